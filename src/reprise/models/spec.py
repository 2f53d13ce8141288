"""What config.json says about a model. Anything that the decoder would get wrong is refused."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reprise.backends.base import KvShape
from reprise.errors import InvalidValue, ModelError
from reprise.files import read_json
from reprise.models.rope import rope_frequencies
from reprise.validation import require_choice, require_integer, require_number

MAX_HEAD_DIM = 256


@dataclass(frozen=True, slots=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_epsilon: float
    rope_frequencies: tuple[float, ...]
    windows: tuple[int | None, ...]  # For each layer, how far back it attends, if not all the way.
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_embeddings: bool

    @property
    def kv_shape(self) -> KvShape:
        return KvShape(len(self.windows), self.kv_heads, self.head_dim, self.heads // self.kv_heads)


@dataclass(frozen=True)
class _Family:
    """How one family differs from Llama."""

    architecture: str
    defaults: dict[str, Any]  # What transformers assumes where config.json is silent.
    biases: dict[str, str | bool] = field(default_factory=dict)  # Always, or by this option.
    qk_norm: bool = False


_ATTENTION_BIAS: dict[str, str | bool] = {"qkv": "attention_bias", "output": "attention_bias"}
_QWEN = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_FAMILIES = {
    "llama": _Family(
        "LlamaForCausalLM", {"max_position_embeddings": 2048}, _ATTENTION_BIAS | {"mlp": "mlp_bias"}
    ),
    "mistral": _Family(
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": _Family("Qwen2ForCausalLM", _QWEN, {"qkv": True}),
    "qwen3": _Family("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}, _ATTENTION_BIAS, qk_norm=True),
}
# Options that change the mathematics, and the values at which they do not.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    "dual_chunk_attention_config": (None,),
    "attn_logit_softcapping": (None,),
    "final_logit_softcapping": (None,),
}


def read_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    try:
        return _parse(read_json(path))
    except InvalidValue as error:
        raise ModelError(f"Cannot run the model of {path}: {error}") from error


def read_outline(folder: Path) -> tuple[KvShape | None, int | None]:
    """The cache's shape and the context's length, as far as any architecture's config tells."""
    config = read_json(folder / "config.json", optional=True)
    config |= config.get("text_config") or {}
    counts = {name: value for name, value in config.items() if isinstance(value, int) and value > 0}
    shape = None
    if {"num_hidden_layers", "num_attention_heads", "hidden_size"} <= counts.keys():
        heads = counts["num_attention_heads"]
        head_dim = counts.get("head_dim", counts["hidden_size"] // heads)
        shape = KvShape(
            counts["num_hidden_layers"], counts.get("num_key_value_heads", heads), head_dim
        )
    return shape, counts.get("max_position_embeddings")


def _parse(config: dict[str, Any]) -> ModelSpec:
    family = _family(config)
    config = family.defaults | config
    _refuse_options(config)

    def count(name: str, default: int | None = None) -> int:
        value: Any = default if config.get(name) is None else config[name]
        require_integer(name, value, 1, 2**30)
        return int(value)

    def has_bias(place: str) -> bool:
        option = family.biases.get(place, False)
        return bool(config.get(option) if isinstance(option, str) else option)

    heads = count("num_attention_heads")
    kv_heads = count("num_key_value_heads", heads)
    head_dim = count("head_dim", count("hidden_size") // heads)
    if heads % kv_heads:
        raise InvalidValue("num_attention_heads must be a multiple of num_key_value_heads.")
    if head_dim % 2 or head_dim > MAX_HEAD_DIM:
        raise InvalidValue(f"head_dim must be even and at most {MAX_HEAD_DIM}, not {head_dim}.")
    epsilon = config.get("rms_norm_eps", 1e-6)
    require_number("rms_norm_eps", epsilon, 0, 1)
    return ModelSpec(
        vocab_size=count("vocab_size"),
        hidden_size=count("hidden_size"),
        intermediate_size=count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=count("max_position_embeddings"),
        norm_epsilon=epsilon,
        rope_frequencies=rope_frequencies(config, head_dim),
        windows=tuple(
            count("sliding_window") if slides else None
            for slides in _sliding_layers(config, count("num_hidden_layers"))
        ),
        qkv_bias=has_bias("qkv"),
        output_bias=has_bias("output"),
        mlp_bias=has_bias("mlp"),
        qk_norm=family.qk_norm,
        tied_embeddings=bool(config.get("tie_word_embeddings")),
    )


def _family(config: dict[str, Any]) -> _Family:
    family = _FAMILIES.get(str(config.get("model_type")))
    names = config.get("architectures")
    if family is None or (names and names != [family.architecture]):
        supported = ", ".join(family.architecture for family in _FAMILIES.values())
        raise InvalidValue(
            f"the architecture {names or ''} of model_type {config.get('model_type')!r} is not "
            f"supported. Use a model of one of these: {supported}."
        )
    return family


def _refuse_options(config: dict[str, Any]) -> None:
    for name in ("quantization_config", "compression_config", "quantization"):
        if quantization := config.get(name):
            method = quantization.get("quant_method") if isinstance(quantization, dict) else None
            raise InvalidValue(
                f"the checkpoint is quantized ({name}: {method or quantization}), which is not "
                "supported. Use the model's bf16, f16 or f32 original."
            )
    for name, neutral in _NEUTRAL.items():
        if config.get(name) is not None and config[name] not in neutral:
            raise InvalidValue(f"{name} = {config[name]!r} is not supported. Use another model.")


def _sliding_layers(config: dict[str, Any], layers: int) -> list[bool]:
    kinds = config.get("layer_types")
    if not config["model_type"].startswith("qwen"):
        # Llama and Mistral have no layer_types. A config that lists some means another model.
        sliding = config["model_type"] == "mistral" and config["sliding_window"] is not None
        for kind in kinds or ():
            require_choice(
                "layer_types", kind, ["sliding_attention" if sliding else "full_attention"]
            )
        return [sliding] * layers
    if not kinds:
        sliding = bool(config.get("use_sliding_window") and config["sliding_window"])
        return [sliding and layer >= config["max_window_layers"] for layer in range(layers)]
    require_integer("The length of layer_types", len(kinds), layers, layers)
    for kind in kinds:
        require_choice("layer_types", kind, ("full_attention", "sliding_attention"))
    return [kind == "sliding_attention" for kind in kinds]
