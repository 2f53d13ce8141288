"""The supported families, each as its differences from Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from reprise.backends.base import Activation
from reprise.errors import InvalidValue

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"


@dataclass(frozen=True)
class Family:
    name: str
    architecture: str
    defaults: dict[str, Any]  # What transformers assumes where config.json is silent.
    kinds: tuple[str, ...] = (FULL,)  # Of layer.
    biases: Mapping[str, str | bool] = field(default_factory=dict)  # Always, or by this option.
    activation: Activation = "silu"
    qk_norm: bool = False
    value_norm: bool = False
    gain_offset: float = 0  # What a norm adds to its stored weights.
    post_norms: bool = False  # Each part's output is normed too.
    scaled_embeddings: bool = False
    scaled_layers: bool = False
    gated_attention: bool = False


def _sizes(vocab: int, hidden: int, inner: int, layers: int, heads: int) -> dict[str, Any]:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }


_ATTENTION_BIAS = {"qkv": "attention_bias", "output": "attention_bias"}
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_QWEN3 = Family(
    "Qwen3",
    "Qwen3ForCausalLM",
    _QWEN | {"max_window_layers": 28, "head_dim": 128},
    (FULL, SLIDING),
    _ATTENTION_BIAS,
    qk_norm=True,
)
_QWEN3_5 = Family(
    "Qwen3.5",
    "Qwen3_5ForCausalLM",
    {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
    },
    (FULL, RECURRENT),
    _ATTENTION_BIAS,
    qk_norm=True,
    gain_offset=1,
    gated_attention=True,
)
_GEMMA = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "sliding_window_pattern": 6,
}
_GEMMA3 = Family(
    "Gemma 3",
    "Gemma3ForCausalLM",
    _sizes(262208, 2304, 9216, 26, 8)
    | _GEMMA
    | {"sliding_window": 4096, "query_pre_attn_scalar": 256}
    | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
    (FULL, SLIDING),
    _ATTENTION_BIAS,
    "gelu",
    qk_norm=True,
    gain_offset=1,
    post_norms=True,
    scaled_embeddings=True,
)
_GEMMA4_DEFAULTS = (
    _sizes(262144, 2304, 9216, 30, 8)
    | _GEMMA
    | {
        "query_pre_attn_scalar": 1,
        "global_head_dim": 512,
        "rope_parameters": {
            SLIDING: {"rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }
)
_GEMMA4 = replace(
    _GEMMA3,
    name="Gemma 4",
    architecture="Gemma4ForCausalLM",
    defaults=_GEMMA4_DEFAULTS | {"sliding_window": 512, "hidden_size_per_layer_input": 256},
    value_norm=True,
    gain_offset=0,
    scaled_layers=True,
)

# By model_type.
FAMILIES = {
    "llama": Family(
        "Llama",
        "LlamaForCausalLM",
        _sizes(32000, 4096, 11008, 32, 32) | {"max_position_embeddings": 2048},
        biases=_ATTENTION_BIAS | {"mlp": "mlp_bias"},
    ),
    "mistral": Family(
        "Mistral",
        "MistralForCausalLM",
        _sizes(32000, 4096, 14336, 32, 32)
        | {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
        | {"use_sliding_window": True},
        (FULL, SLIDING),
    ),
    "qwen2": Family(
        "Qwen2",
        "Qwen2ForCausalLM",
        _QWEN | {"max_window_layers": 28},
        (FULL, SLIDING),
        {"qkv": True},
    ),
    "qwen3": _QWEN3,
    "qwen3_moe": replace(
        _QWEN3,
        name="Qwen3-MoE",
        architecture="Qwen3MoeForCausalLM",
        defaults=_QWEN | {"num_key_value_heads": 4, "num_experts": 128, "norm_topk_prob": False},
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(
        _QWEN3_5,
        architecture="Qwen3_5MoeForCausalLM",
        defaults=_QWEN3_5.defaults
        | {"num_key_value_heads": 2, "num_experts": 256, "shared_expert_intermediate_size": 512},
    ),
    "gemma3_text": _GEMMA3,
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": replace(
        _GEMMA4,
        architecture="Gemma4UnifiedForCausalLM",
        defaults=_GEMMA4_DEFAULTS | {"sliding_window": 1024, "max_position_embeddings": 262144},
    ),
}
# Models that put a vision or audio tower before a text model, and its type unless they name it.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "llava": "llama",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}


def text_model(config: dict[str, Any]) -> tuple[Family, dict[str, Any]]:
    """The family of a config's text model, and all that model's options."""
    kind, names = str(config.get("model_type")), config.get("architectures")
    if kind in WRAPPERS and isinstance(text := config.get("text_config"), dict):
        tied = {"tie_word_embeddings": True} if config.get("tie_word_embeddings") else {}
        kind, config = str(text.get("model_type", WRAPPERS[kind])), text | tied
        generates = "ForConditionalGeneration" in str(names)
        names = None if generates else names
    family = FAMILIES.get(kind)
    if family is None or (names and names != [family.architecture]):
        supported = ", ".join(dict.fromkeys(family.name for family in FAMILIES.values()))
        raise InvalidValue(
            f"the architecture {names or ''} of model_type {kind!r} is not supported. Use a model "
            f"that generates text, of one of these families: {supported}."
        )
    if config.get("rope_parameters") is None:  # Unlike other nulls, this one asks for the default.
        config = {name: value for name, value in config.items() if name != "rope_parameters"}
    return family, family.defaults | config
