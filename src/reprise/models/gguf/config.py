"""From a GGUF's metadata to a config in transformers' terms, from which a family makes its spec.

Where the metadata is silent, this assumes what llama.cpp does.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from reprise.errors import InvalidValue
from reprise.models.families.config import FULL, MAX_LAYERS, RECURRENT, SLIDING
from reprise.models.gguf.header import Header, Strings
from reprise.validation import require_integer, require_number

_Config = dict[str, Any]


class _Options:
    """The keys that start with the architecture's name, less that name."""

    def __init__(self, header: Header) -> None:
        self._metadata, self.tensors = header.metadata, header.tensors
        self.architecture = str(header.metadata.get("general.architecture"))

    def get(self, key: str, default: Any = None) -> Any:
        value = self._metadata.get(f"{self.architecture}.{key}", default)
        if isinstance(value, np.ndarray) and len(value) <= 2 * MAX_LAYERS:
            return value.tolist()
        return repr(value) if isinstance(value, np.ndarray | Strings) else value

    def count(self, key: str, default: int | None = None, least: int = 1, most: int = 2**30) -> int:
        require_integer(f"{self.architecture}.{key}", value := self.get(key, default), least, most)
        return int(value)

    @property
    def layers(self) -> int:
        """The last blocks may be a head that drafts tokens."""
        blocks = self.count("block_count", most=MAX_LAYERS)
        return blocks - self.count("nextn_predict_layers", 0, least=0, most=blocks - 1)

    def each_layer(self, key: str, default: Any = None) -> list[Any]:
        """A key that has one value for all the layers, or a list of them."""
        if not isinstance(value := self.get(key, default), list):
            return [value] * self.layers
        if len(value) < self.layers:
            raise InvalidValue(f"{self.architecture}.{key} must have a value for each layer.")
        return value[: self.layers]


def read_config(header: Header) -> _Config:
    """Of an unknown architecture too, as far as it goes. Raises InvalidValue."""
    options = _Options(header)
    kind, special = ARCHITECTURES.get(options.architecture, (options.architecture, None))
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    embedding = header.tensors.get("token_embd.weight")
    config = {
        "model_type": kind,
        "vocab_size": embedding.rows if embedding else isinstance(tokens, Strings) and tokens.count,
        "hidden_size": options.get("embedding_length"),
        "intermediate_size": options.get("feed_forward_length"),
        "num_hidden_layers": options.layers,
        "num_attention_heads": options.get("attention.head_count"),
        "num_key_value_heads": options.get("attention.head_count_kv"),
        "head_dim": options.get("attention.key_length"),
        "max_position_embeddings": options.get("context_length"),
        "rms_norm_eps": options.get("attention.layer_norm_rms_epsilon"),
        "is_causal": options.get("attention.causal"),
        "final_logit_softcapping": options.get("final_logit_softcapping") or None,
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": any(name.endswith(".attn_output.bias") for name in header.tensors),
    }
    if special:
        config |= {"rope_parameters": _rope(options)} | special(options)
    return config


def _rope(options: _Options) -> _Config:
    """Llama 3's scaling and Gemma 4's are not here. The file has them as a tensor of divisors."""
    usual = options.count("embedding_length") // options.count("attention.head_count")
    head_dim = options.count("attention.key_length", usual)
    rope = {
        "rope_theta": options.get("rope.freq_base", 10000.0),
        "partial_rotary_factor": options.count("rope.dimension_count", head_dim) / head_dim,
    }
    kind = options.get("rope.scaling.type", "linear")
    factor = options.get("rope.scaling.factor", options.get("rope.scale_linear", 0))
    require_number("rope.scaling.factor", factor, 0, 1e30)
    if kind == "none" or (kind == "linear" and not factor):
        return rope
    return rope | {"rope_type": kind, "factor": factor}


def _llama(options: _Options) -> _Config:
    if options.get("expert_count"):
        raise InvalidValue("Llama with experts, such as Mixtral, is not supported.")
    return {"mlp_bias": "blk.0.ffn_down.bias" in options.tensors}


def _experts(options: _Options) -> _Config:
    return {
        "num_experts": options.count("expert_count"),
        "num_experts_per_tok": options.get("expert_used_count"),
        "moe_intermediate_size": options.get("expert_feed_forward_length"),
    }


def _qwen3_5(options: _Options) -> _Config:
    value_heads, key = options.count("ssm.time_step_rank"), "attention.recurrent_layers"
    types = [RECURRENT if recurrent else FULL for recurrent in options.each_layer(key)]
    return {
        "layer_types": types if options.get(key) else None,
        "full_attention_interval": options.get("full_attention_interval", 4),
        "linear_num_key_heads": options.get("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": options.get("ssm.state_size"),
        "linear_value_head_dim": options.count("ssm.inner_size") // value_heads,
        "linear_conv_kernel_dim": options.get("ssm.conv_kernel"),
    }


def _qwen3_5_moe(options: _Options) -> _Config:
    shared = {"shared_expert_intermediate_size": options.get("expert_shared_feed_forward_length")}
    return _qwen3_5(options) | _experts(options) | shared


def _windows(options: _Options) -> _Config:
    """Gemma's. The pattern is a period, or else says of each layer whether it slides."""
    window, key = options.get("attention.sliding_window"), "attention.sliding_window_pattern"
    if isinstance(options.get(key), list):
        slides = options.each_layer(key)
    else:
        period = options.count(key, 6)
        slides = [(n + 1) % period for n in range(options.layers)]
    return {
        "sliding_window": window,
        "layer_types": [SLIDING if window and own else FULL for own in slides],
        "rope_parameters": {
            FULL: _rope(options),
            SLIDING: {"rope_theta": options.get("rope.freq_base_swa", 10000.0)},
        },
    }


def _gemma3(options: _Options) -> _Config:
    scalar = options.count("attention.key_length")
    if options.layers == 62:  # No key tells that the 27B model scales its scores otherwise.
        scalar = options.count("embedding_length") // options.count("attention.head_count")
    return _windows(options) | {"query_pre_attn_scalar": scalar}


def _gemma4(options: _Options) -> _Config:
    config = _windows(options)
    types, sizes = config["layer_types"], options.each_layer("feed_forward_length")
    kv_heads = options.each_layer("attention.head_count_kv")
    head_dims = {FULL: "attention.key_length", SLIDING: "attention.key_length_swa"}
    first_full = f"blk.{types.index(FULL) if FULL in types else 0}.attn"
    config |= {
        "per_layer_config": {
            str(n): {"head_dim": options.get(head_dims[kind]), "num_key_value_heads": kv_heads[n]}
            for n, kind in enumerate(types)
        },
        "attention_k_eq_v": f"{first_full}_k.weight" in options.tensors
        and f"{first_full}_v.weight" not in options.tensors,
        "intermediate_size": sizes[0],
        "use_double_wide_mlp": sizes[-1] != sizes[0],
        "num_kv_shared_layers": options.get("attention.shared_kv_layers"),
        "hidden_size_per_layer_input": options.get("embedding_length_per_layer_input"),
    }
    if options.get("expert_count"):
        config |= _experts(options)
        config |= {"enable_moe_block": True, "top_k_experts": config["num_experts_per_tok"]}
    return config


# Each has a model_type, and a function for what is its own. Mistral is mostly stored as llama.
ARCHITECTURES: dict[str, tuple[str, Callable[[_Options], _Config]]] = {
    "llama": ("llama", _llama),
    "mistral3": ("mistral", lambda _: {"sliding_window": None}),
    "qwen2": ("qwen2", lambda _: {}),
    "qwen3": ("qwen3", lambda _: {}),
    "qwen3moe": ("qwen3_moe", lambda options: _experts(options) | {"norm_topk_prob": True}),
    "qwen35": ("qwen3_5_text", _qwen3_5),
    "qwen35moe": ("qwen3_5_moe_text", _qwen3_5_moe),
    "gemma3": ("gemma3_text", _gemma3),
    "gemma4": ("gemma4_text", _gemma4),
}
