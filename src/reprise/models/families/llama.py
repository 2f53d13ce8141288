"""Llama and Mistral."""

from reprise.models.families.config import FULL, SLIDING, Config, Family, sizes
from reprise.models.spec import ModelSpec, TensorNames

NAMES = TensorNames()


def llama(config: Config) -> ModelSpec:
    layers = config.dense_layers(config.layer_types(lambda _: FULL))
    return config.model(layers, NAMES, mlp_bias=config.flag("mlp_bias"))


def mistral(config: Config) -> ModelSpec:
    slides = config.flag("use_sliding_window") and config.flag("sliding_window")
    types = config.layer_types(lambda _: SLIDING if slides else FULL)
    return config.model(config.dense_layers(types, qkv_bias=False, output_bias=False), NAMES)


FAMILIES = {
    "llama": Family(
        "Llama",
        "LlamaForCausalLM",
        llama,
        sizes(32000, 4096, 11008, 32, 32) | {"max_position_embeddings": 2048},
        wrappers=("llava",),
    ),
    "mistral": Family(
        "Mistral",
        "MistralForCausalLM",
        mistral,
        sizes(32000, 4096, 14336, 32, 32)
        | {"max_position_embeddings": 131072, "num_key_value_heads": 8}
        | {"sliding_window": 4096, "use_sliding_window": True},
        wrappers=("mistral3",),
    ),
}
