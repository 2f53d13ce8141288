"""From a config in transformers' terms to a spec.

Each family is one function, one table of tensor names and an entry in its module's `FAMILIES`, by
model_type. To add one that resembles another, add it to that one's module.
"""

import re
from typing import Any

from reprise.backends.base import CacheShape, KvShape
from reprise.errors import InvalidValue
from reprise.models.families import deepseek, gemma, glm, gpt_oss, granite, llama, mistral, qwen
from reprise.models.families.config import Config, Family
from reprise.models.spec import ModelSpec

_MODULES = llama, mistral, qwen, gemma, gpt_oss, granite, glm, deepseek
FAMILIES: dict[str, Family] = {
    kind: family for module in _MODULES for kind, family in module.FAMILIES.items()
}
ENCODERS = "bert", "roberta", "xlm-roberta", "camembert"  # See pooling/bert.py.
_WRAPPED = {wrapper: kind for kind, family in FAMILIES.items() for wrapper in family.wrappers}


def read_spec(config: dict[str, Any]) -> ModelSpec:
    """Of the config's text model. Anything that the decoder would get wrong is refused."""
    kind, names = str(config.get("model_type")), config.get("architectures")
    if kind in _WRAPPED and isinstance(text := text_config(config), dict):
        tied = {"tie_word_embeddings": True} if config.get("tie_word_embeddings") else {}
        own = str(text.get("model_type", kind))
        kind, config = _WRAPPED[kind] if own in (kind, f"{kind}_text") else own, text | tied
        names = None if "ForConditionalGeneration" in str(names) else names
    family = FAMILIES.get(kind)
    # A lookalike's config may name the class of the family that it looks like.
    if family is None or (names and _as_generating(names) not in _architectures(family)):
        supported = ", ".join(dict.fromkeys(family.name for family in FAMILIES.values()))
        raise InvalidValue(
            f"the architecture {names or ''} of model_type {kind!r} is not supported. Use a model "
            f"of one of these families: {supported}. To embed or rerank, BERT and RoBERTa do too."
        )
    if config.get("rope_parameters") is None:  # Unlike other nulls, this one asks for the default.
        config = {name: value for name, value in config.items() if name != "rope_parameters"}
    return family.read(Config(family.name, {**family.defaults, **config}))


def text_config(config: dict[str, Any]) -> Any:
    """Qwen2.5-VL has its text model's options beside its own."""
    is_flat = config.get("model_type") == "qwen2_5_vl" and not config.get("text_config")
    return config if is_flat else config.get("text_config")


def _as_generating(names: Any) -> Any:
    """The same body may have been saved with another head, or with none."""
    other_head = re.compile("(Model|ForSequenceClassification)$")
    return (
        [other_head.sub("ForCausalLM", str(own)) for own in names] if type(names) is list else names
    )


def _architectures(family: Family) -> list[list[str]]:
    return [
        [own.architecture]
        for own in FAMILIES.values()
        if own.name == family.name and own.read is family.read
    ]


def estimate_cache(config: dict[str, Any]) -> tuple[CacheShape | None, int | None]:
    """The cache's shape and the context's length, as far as even an unknown family's are told."""
    try:
        spec = read_spec(config)
    except InvalidValue:
        config = config | (config.get("text_config") or {})
    else:
        return spec.cache, spec.max_positions
    counts = {name: value for name, value in config.items() if isinstance(value, int) and value > 0}
    shape = None
    if {"num_hidden_layers", "num_attention_heads", "hidden_size"} <= counts.keys():
        layers, heads = counts["num_hidden_layers"], counts["num_attention_heads"]
        head_dim = counts.get("head_dim", counts["hidden_size"] // heads)
        shape = CacheShape((KvShape(layers, counts.get("num_key_value_heads", heads), head_dim),))
        if rank := counts.get("kv_lora_rank"):
            turned = counts.get("qk_rope_head_dim", head_dim)
            shape = CacheShape((KvShape(layers, 1, rank, turned_dim=turned),))
    return shape, counts.get("max_position_embeddings")
