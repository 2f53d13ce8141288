"""The frequencies of rotary position embeddings."""

import math
from typing import Any

import numpy as np

from reprise.errors import InvalidValue
from reprise.validation import require_choice, require_number


def rope_frequencies(config: dict[str, Any], head_dim: int) -> tuple[float, ...]:
    """Radians per position for each pair of a head's dimensions."""
    # transformers 4 writes rope_scaling beside rope_theta; 5 puts both in rope_parameters.
    section = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    options = config.get(section) or {}
    if not isinstance(options, dict) or any(isinstance(value, dict) for value in options.values()):
        raise InvalidValue(f"{section} must be one set of options for all layers.")
    options = {"rope_theta": config.get("rope_theta", 10000)} | options

    def number(name: str) -> float:
        require_number(name, options.get(name), 1e-6, 1e30)
        return float(options[name])

    kind = options.get("rope_type", options.get("type", "default"))
    require_choice(f"The rope_type in {section}", kind, ("default", "linear", "llama3"))
    require_choice("partial_rotary_factor", options.get("partial_rotary_factor", 1), [1])
    frequencies = number("rope_theta") ** (-np.arange(0, head_dim, 2) / head_dim)
    if kind == "linear":
        frequencies /= number("factor")
    elif kind == "llama3":
        # Waves that turn often within the original context stay, slow ones are stretched by the
        # factor, and those between are blended.
        turns = frequencies * number("original_max_position_embeddings") / (2 * math.pi)
        bounds = number("low_freq_factor"), number("high_freq_factor")
        frequencies *= np.interp(turns, bounds, (1 / number("factor"), 1))
    return tuple(frequencies.tolist())
