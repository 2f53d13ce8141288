"""The frequencies of rotary position embeddings."""

import math
from typing import Any

import numpy as np

from reprise.errors import InvalidValue
from reprise.validation import require_choice, require_number


def rope_frequencies(config: dict[str, Any], head_dim: int, layer_type: str) -> tuple[float, ...]:
    """Radians per position for each pair of the dimensions that turn, a head's first."""
    options = _options(config, layer_type)

    def number(name: str) -> float:
        require_number(name, options.get(name), 1e-6, 1e30)
        return float(options[name])

    kind = options.get("rope_type", options.get("type", "default"))
    require_choice("rope_type", kind, ("default", "linear", "llama3", "proportional"))
    require_number("partial_rotary_factor", options["partial_rotary_factor"], 2 / head_dim, 1)
    turning = int(head_dim * options["partial_rotary_factor"]) // 2 * 2
    width = head_dim if kind == "proportional" else turning
    frequencies = number("rope_theta") ** (-np.arange(0, width, 2) / width)
    frequencies[turning // 2 :] = 0
    if kind == "linear" or (kind == "proportional" and "factor" in options):
        frequencies /= number("factor")
    elif kind == "llama3":
        # Waves that turn often within the original context stay, slow ones are stretched by the
        # factor, and those between are blended.
        turns = frequencies * number("original_max_position_embeddings") / (2 * math.pi)
        bounds = number("low_freq_factor"), number("high_freq_factor")
        frequencies *= np.interp(turns, bounds, (1 / number("factor"), 1))
    return tuple(frequencies.tolist())


def _options(config: dict[str, Any], layer_type: str) -> dict[str, Any]:
    """transformers 4 writes rope_scaling beside rope_theta, and 5 puts both in rope_parameters."""
    theta, scaling = config.get("rope_theta", 10000), config.get("rope_scaling") or {}
    own = config.get("rope_parameters") or {}
    if not isinstance(own, dict) or not isinstance(scaling, dict):
        raise InvalidValue("rope_parameters and rope_scaling must be objects.")
    if any(isinstance(value, dict) for value in own.values()):
        if not isinstance(own := own.get(layer_type), dict):
            raise InvalidValue(f"rope_parameters has no options for {layer_type}.")
    elif scaling:
        own = {}
    share = config.get("partial_rotary_factor") or 1
    return {"rope_theta": theta, "partial_rotary_factor": share} | own | scaling
