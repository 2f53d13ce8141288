"""From Mistral's params.json to the terms of transformers' config.json."""

from typing import Any

from reprise.errors import InvalidValue
from reprise.models.families.config import FULL, SLIDING
from reprise.validation import object_in

_Options = dict[str, Any]
_SIZES = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "vocab_size": "vocab_size",
}
_YARN = {
    "factor": "factor",
    "original_max_position_embeddings": "original_max_position_embeddings",
    "beta": "beta_fast",
    "alpha": "beta_slow",
}
_UNSUPPORTED = {
    "kv_lora_rank": "latent attention",
    "num_shared_experts": "shared experts",
    "whisper_model_args": "an audio encoder",
    "ada_rms_norm_t_cond": "norms that depend on time",
    "lora": "an adapter",
}
_UNSTATED_CONTEXT = 128_000  # As in vLLM.


def translate_params(params: _Options) -> _Options:
    """Raises InvalidValue for a model that the result would not describe."""
    if (kind := params.get("model_type", "transformer")) != "transformer":
        raise InvalidValue(f"the model_type {kind!r} is not supported.")
    experts = object_in(params, "moe")
    stated = params | experts | object_in(params, "multimodal")
    if found := next(filter(stated.get, _UNSUPPORTED), None):
        raise InvalidValue(
            f"it has {_UNSUPPORTED[found]} ({found}), which cannot be read from Mistral's own "
            "format. Use a copy of it in the transformers format."
        )
    config = _renamed(params, _SIZES) | _windows(params)
    config |= {
        "model_type": "mixtral" if experts else "ministral3" if params.get("yarn") else "mistral",
        "hidden_act": params.get("activation") or "silu",
        "max_position_embeddings": params.get("max_position_embeddings") or _UNSTATED_CONTEXT,
        "tie_word_embeddings": bool(params.get("tied_embeddings")),
        "rope_parameters": _rope(params),
    }
    if head_dim := params.get("head_dim"):
        config["head_dim"] = head_dim
    if experts:
        names = {"num_experts": "num_local_experts", "num_experts_per_tok": "num_experts_per_tok"}
        config |= _renamed(experts, names)
    if options := object_in(params, "quantization_config") or object_in(params, "quantization"):
        is_fp8 = options.get("qformat_weight") == "fp8_e4m3"
        config["quantization_config"] = {"quant_method": "fp8"} if is_fp8 else options
    return config


def _windows(params: _Options) -> _Options:
    """A list of them repeats through the layers, and null in it means full attention."""
    windows = params.get("sliding_window")
    if not isinstance(windows, list):
        return {"sliding_window": windows}
    sizes, layers = list(filter(None, windows)), params["n_layers"]
    if not (windows and isinstance(layers, int)) or sizes[1:] != sizes[:-1]:
        raise InvalidValue("sliding_window must list windows of one size.")
    types = [SLIDING if windows[layer % len(windows)] else FULL for layer in range(layers)]
    return {"sliding_window": sizes[0] if sizes else None, "layer_types": types}


def _rope(params: _Options) -> _Options:
    rope = {"rope_type": "default", "rope_theta": params.get("rope_theta") or 10_000.0}
    yarn, queries = object_in(params, "yarn"), object_in(params, "llama_4_scaling")
    start = "original_max_position_embeddings"
    if queries and queries.get(start) != yarn.get(start):
        raise InvalidValue(f"llama_4_scaling must have the same {start} as yarn.")
    if yarn:
        rope |= _renamed(yarn, _YARN)
        rope |= {"rope_type": "yarn", "llama_4_scaling_beta": queries.get("beta", 0.0)}
        if not yarn.get("apply_scale", True):
            rope["attention_factor"] = 1.0
    return rope


def _renamed(options: _Options, names: dict[str, str]) -> _Options:
    if missing := [name for name in names if options.get(name) is None]:
        raise InvalidValue(f"{missing[0]} is missing. Download the model again.")
    return {new: options[old] for old, new in names.items()}
