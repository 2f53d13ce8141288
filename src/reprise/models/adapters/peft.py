"""Reading a LoRA adapter as PEFT saves it. Whatever would be applied wrongly is refused."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from reprise.backends.base import Floats, LowRank
from reprise.backends.weights import DenseWeight
from reprise.errors import InvalidValue
from reprise.files import read_json
from reprise.models.huggingface.checkpoint import text_name
from reprise.models.huggingface.folder import ADAPTER
from reprise.models.huggingface.tensors import FLOATS, Tensor, read_header
from reprise.validation import require_number

WEIGHTS = "adapter_model.safetensors"
# These say how it was trained or where it came from, or only what the tensors say too.
_HARMLESS = """
    auto_mapping base_model_name_or_path ensure_weight_tying eva_config exclude_modules
    fan_in_fan_out inference_mode layers_pattern layers_to_transform loftq_config lora_dropout
    megatron_core peft_version qalora_group_size r rank_pattern revision runtime_config
    target_modules task_type
"""
_SCALING = "lora_alpha", "alpha_pattern", "use_rslora"
# Any other option must be off or empty. The other ways to start change the base model's weights.
_CHOICES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_TENSOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
_MERGE = "Merge it into the model with PEFT's merge_and_unload instead."


def read_modules(
    folder: Path, shapes: Mapping[str, tuple[int, int]], max_rank: int
) -> dict[str, LowRank]:
    """For a model in which the weights of these shapes take adapters."""
    config = read_json(folder / ADAPTER)
    _check_options(config)
    base = config.get("base_model_name_or_path")
    advice = f"It was trained on {base!r:.200}." if base else "Check its base model."
    modules = {}
    for name, (down, up) in _pairs(folder).items():
        if not (ups := _floats(up)).any():
            continue  # As PEFT starts it, and leaves it in a part that training never reaches.
        if (shape := shapes.get(own := text_name(name))) is None:
            raise InvalidValue(
                f"it changes {name:.200}, which this model lacks or cannot adapt. Only attention's "
                f"and the MLPs' products take adapters, and not experts'. {advice} {_MERGE}"
            )
        rank = down.shape[0]
        if (down.shape, up.shape) != ((rank, shape[1]), (shape[0], rank)):
            raise InvalidValue(
                f"it is for another model: its {name:.200} is {up.shape[0]} by {down.shape[1]}, "
                f"and this one's is {shape[0]} by {shape[1]}. {advice}"
            )
        if rank > max_rank:
            raise InvalidValue(
                f"its rank is {rank}, which is above {max_rank}. Raise max_lora_rank."
            )
        modules[own] = LowRank(_floats(down), ups * np.float32(_scale(config, name, rank)))
    return modules


def _check_options(config: Mapping[str, Any]) -> None:
    for name, value in config.items():
        if not value or name in _SCALING or name in _HARMLESS.split():
            continue
        if value not in _CHOICES.get(name, ()):
            raise InvalidValue(f"{name:.100} = {value!r:.100} is not supported. {_MERGE}")


def _pairs(folder: Path) -> dict[str, tuple[Tensor, Tensor]]:
    sides: dict[str, dict[str, Tensor]] = {}
    for name, tensor in read_header(folder / WEIGHTS).items():
        if not (found := _TENSOR.fullmatch(name)):
            raise InvalidValue(f"it holds {name:.200}, which is not supported. {_MERGE}")
        sides.setdefault(found["module"], {})[found["side"]] = tensor
    if not sides:
        raise InvalidValue(f"its {WEIGHTS} is empty. Save it again.")
    for module, own in sides.items():
        if len(own) < 2 or not all(
            len(side.shape) > 1 and all(side.shape) for side in own.values()
        ):
            raise InvalidValue(f"{module:.200} lacks one of its two matrices. Save it again.")
    return {module: (own["A"], own["B"]) for module, own in sides.items()}


def _floats(tensor: Tensor) -> Floats:
    floats = DenseWeight(FLOATS[tensor.of_type(*FLOATS).dtype], tensor.read()).floats()
    if not np.isfinite(floats).all():
        raise InvalidValue(f"{tensor.name:.200} is not finite. Its training may have diverged.")
    return floats


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    alpha = config.get("lora_alpha", 8)
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        alpha = next((own for key, own in patterns if re.match(rf"(.*\.)?({key})$", module)), alpha)
    except (re.error, AttributeError) as error:
        raise InvalidValue("alpha_pattern must map regular expressions to numbers.") from error
    require_number("lora_alpha", alpha, -1e6, 1e6)
    return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
