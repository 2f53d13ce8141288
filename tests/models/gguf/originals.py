"""The tiny random models from which llama.cpp made the files in tests/fixtures/gguf."""

import zlib

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from reprise.models.families.config import FULL, SLIDING
from tests.support import tiny_config

# Quantized rows come in blocks of 32, or of 256 for the types that end in K.
_SIZES = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
_SIZES |= {"num_attention_heads": 4}
_EXPERTS = {"moe_intermediate_size": 32, "num_experts": 5}
_DELTA = {"linear_key_head_dim": 8, "linear_num_value_heads": 6, "linear_value_head_dim": 16}
_GEMMA4 = {"global_head_dim": 32, "intermediate_size": 32}
# These leave out what no real model has, and so GGUF cannot say.
MODELS = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 24}),
    "mistral3": ("mistral", {"sliding_window": None, "num_hidden_layers": 1}),
    "qwen2": ("qwen2", {"use_sliding_window": False}),
    "qwen3": ("qwen3", {}),
    "qwen3moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": []}),
    "gemma3": (
        "gemma3_text",
        {"num_hidden_layers": 6, "layer_types": [*[SLIDING] * 5, FULL]}
        | {"query_pre_attn_scalar": 16, "intermediate_size": 32},
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA4 | _EXPERTS | {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 32},
    ),
    "gemma4-unified": ("gemma4_unified_text", _GEMMA4),
    "qwen35": ("qwen3_5_text", _DELTA),
    "qwen35moe": ("qwen3_5_moe_text", _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 64}),
    "wide": (
        "llama",
        {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
        | {"num_key_value_heads": 1, "tie_word_embeddings": True},
    ),
}
AWKWARD = [
    *("Hello", " world", "don't", "I'LL", "we'Ve", "camelCaseHTTP", "path/to/\n", "a_b-c"),
    *(" ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", " \n ", "\u00a0", "\u3000", "\0"),
    *("7", "1234567", "3.14", "\u00bd", "\u0663", "!?", "...", '{"a": [1]}', "<|im", "</s>"),
    *("\u00e9", "e\u0301", "\u0939\u093f\u0902", "\u4f60\u597d", "\U0001f642\u200d", "\u2581"),
]


def original(name):
    """Its weights depend only on their names, so they are the same on every machine.

    Those of a matrix take three values, which Q8_0 holds exactly and which compress well.
    """
    family, options = MODELS[name]
    model = AutoModelForCausalLM.from_config(tiny_config(family, **_SIZES | options))
    scalars = [pair for pair in model.named_buffers() if pair[0].endswith("layer_scalar")]
    for key, weight in (*model.requires_grad_(False).named_parameters(), *scalars):
        random = np.random.RandomState(zlib.crc32(key.encode()))
        if weight.ndim > 1:
            step = 127 / 2 ** round(6.2 + np.log2(weight.shape[-1]) / 2)
            values = step * random.randint(-1, 2, weight.shape)
        elif key.endswith("A_log"):
            values = random.randint(-48, 0, weight.shape) / 8
        else:
            is_gain = ("norm" in key or "scal" in key) and bool(weight.any())
            values = is_gain + random.randint(-20, 21, weight.shape) / 64
        weight.copy_(torch.from_numpy(values))
    return model
