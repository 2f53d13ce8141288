"""What config.json says about a model. Anything that the decoder would get wrong is refused."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reprise.backends.base import CacheShape, DeltaShape, KvShape
from reprise.errors import InvalidValue, ModelError
from reprise.files import read_json
from reprise.models.families import FULL, RECURRENT, SLIDING, Family, text_model
from reprise.models.rope import rope_frequencies
from reprise.validation import require_choice, require_integer, require_number

MAX_HEAD_DIM = 512
MAX_LAYERS = 512


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    shape: KvShape
    frequencies: tuple[float, ...]  # For each pair of the dimensions that turn.
    sharpness: float  # What scores are multiplied by, besides the usual 1 / sqrt(head_dim).
    keys_are_values: bool  # One projection makes both.


@dataclass(frozen=True, slots=True)
class ExpertSpec:
    count: int
    chosen: int
    size: int
    renormalize: bool


@dataclass(frozen=True, slots=True)
class LayerSpec:
    attention: AttentionSpec | None  # None if it is recurrent.
    place: int  # In the cache, among the layers of its kind.
    borrows: bool  # Whether the keys and values there are an earlier layer's.
    mlp_size: int  # Beside experts it may be 0.
    sparse: bool  # Whether it has experts.


@dataclass(frozen=True, slots=True)
class ModelSpec:
    family: Family
    vocab_size: int
    hidden_size: int
    max_positions: int
    norm_epsilon: float
    layers: tuple[LayerSpec, ...]
    cache: CacheShape
    experts: ExpertSpec | None
    layer_input_size: int  # Of an embedding that each layer has of its own, or 0.
    biases: frozenset[str]  # Of qkv, output and mlp.
    tied_embeddings: bool
    logit_cap: float


# Options that change the mathematics, and the values at which they do not.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False, "vision"),
    "dual_chunk_attention_config": (None,),
    "attn_logit_softcapping": (None,),
}
_ACTIVATIONS: dict[str, dict[str, tuple[object, ...]]] = {
    "silu": {"hidden_act": ("silu", "swish"), "final_logit_softcapping": (None,)},
    "gelu": {"hidden_activation": ("gelu_pytorch_tanh",)},
}


def read_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    try:
        config = read_json(path)
        _refuse_quantization(config)
        return _Parser(*text_model(config)).model()
    except InvalidValue as error:
        raise ModelError(f"Cannot run the model of {path}: {error}") from error


def read_outline(folder: Path) -> tuple[CacheShape | None, int | None]:
    """The cache's shape and the context's length, as far as any architecture's config tells."""
    config = read_json(folder / "config.json", optional=True)
    try:
        spec = _Parser(*text_model(config)).model()
    except InvalidValue:
        config |= config.get("text_config") or {}
    else:
        return spec.cache, spec.max_positions
    counts = {name: value for name, value in config.items() if isinstance(value, int) and value > 0}
    shape = None
    if {"num_hidden_layers", "num_attention_heads", "hidden_size"} <= counts.keys():
        layers, heads = counts["num_hidden_layers"], counts["num_attention_heads"]
        head_dim = counts.get("head_dim", counts["hidden_size"] // heads)
        shape = CacheShape((KvShape(layers, counts.get("num_key_value_heads", heads), head_dim),))
    return shape, counts.get("max_position_embeddings")


def _refuse_quantization(config: dict[str, Any]) -> None:
    for name in ("quantization_config", "compression_config", "quantization"):
        if quantization := config.get(name):
            method = quantization.get("quant_method") if isinstance(quantization, dict) else None
            raise InvalidValue(
                f"the checkpoint is quantized ({name}: {method or quantization}), which is not "
                "supported. Use the model's bf16, f16 or f32 original."
            )


@dataclass(frozen=True)
class _Parser:
    family: Family
    config: dict[str, Any]

    def model(self) -> ModelSpec:
        family, config = self.family, self.config
        for name, neutral in (_NEUTRAL | _ACTIVATIONS[family.activation]).items():
            if config.get(name) is not None and config[name] not in neutral:
                raise InvalidValue(
                    f"{name} = {config[name]!r} is not supported. Use another model."
                )
        kinds, experts = self._kinds(), self._experts()
        own = kinds[: len(kinds) - self._count("num_kv_shared_layers", 0, least=0, most=len(kinds))]
        if set(own) != set(kinds):
            raise InvalidValue("num_kv_shared_layers leaves some layers no keys to share.")
        attention = {
            kind: self._attention(kind, kinds, own.count(kind))
            for kind in (FULL, SLIDING)
            if kind in kinds
        }
        layers = []
        for number, kind in enumerate(kinds):
            borrows, sparse = number >= len(own), experts is not None and self._is_sparse(number)
            place, size = own[: number + 1].count(kind) - 1, self._mlp_size(borrows, sparse)
            layers.append(LayerSpec(attention.get(kind), place, borrows, size, sparse))
        groups = tuple(spec.shape for spec in attention.values())
        delta = self._delta() if RECURRENT in kinds else None
        biases = family.biases.items()
        return ModelSpec(
            family=family,
            vocab_size=self._count("vocab_size"),
            hidden_size=self._count("hidden_size"),
            max_positions=self._count("max_position_embeddings"),
            norm_epsilon=self._number("rms_norm_eps", 1e-6, 1),
            layers=tuple(layers),
            cache=CacheShape(groups, delta, kinds.count(RECURRENT)),
            experts=experts,
            layer_input_size=self._count("hidden_size_per_layer_input", 0, least=0),
            biases=frozenset(part for part, by in biases if by is True or config.get(str(by))),
            tied_embeddings=bool(config.get("tie_word_embeddings")),
            logit_cap=self._number("final_logit_softcapping", 0, 1e6),
        )

    def _kinds(self) -> list[str]:
        config, family = self.config, self.family
        numbers = range(self._count("num_hidden_layers", most=MAX_LAYERS))
        if every := family.defaults.keys() & {"sliding_window_pattern", "full_attention_interval"}:
            interval = self._count(every.pop())
            usual = [family.kinds[1] if (n + 1) % interval else FULL for n in numbers]
        else:
            slides = SLIDING in family.kinds and config.get("use_sliding_window")
            layered = "max_window_layers" in family.defaults
            first = self._count("max_window_layers", least=0) if layered else 0
            sliding = numbers[first:] if slides and config["sliding_window"] else ()
            usual = [SLIDING if number in sliding else FULL for number in numbers]
            if (
                not layered
            ):  # It has no layer_types. A config that lists others means another model.
                for kind in config.get("layer_types") or ():
                    require_choice("layer_types", kind, usual[:1])
        kinds = config.get("layer_types") or usual
        if not isinstance(kinds, list) or len(kinds) != len(numbers):
            raise InvalidValue(f"layer_types must be a list of {len(numbers)}, one for each layer.")
        for kind in kinds:
            require_choice("layer_types", kind, family.kinds)
        if set(kinds) == {RECURRENT}:
            raise InvalidValue(f"layer_types must have {FULL} at least once.")
        # Gemma 4's last layer attends to everything, whatever the list says.
        return [*kinds[:-1], FULL] if "global_head_dim" in family.defaults else kinds

    def _attention(self, kind: str, kinds: list[str], layers: int) -> AttentionSpec:
        own = _Parser(self.family, self.config | self._overrides(kind, kinds))
        heads = own._count("num_attention_heads")
        kv_heads = own._count("num_key_value_heads", heads)
        head_dim = own._count("head_dim", own._count("hidden_size") // heads)
        if heads % kv_heads:
            raise InvalidValue("num_attention_heads must be a multiple of num_key_value_heads.")
        if head_dim % 2 or head_dim > MAX_HEAD_DIM:
            raise InvalidValue(f"head_dim must be even and at most {MAX_HEAD_DIM}, not {head_dim}.")
        frequencies = rope_frequencies(own.config, head_dim, kind)
        if 2 * len(frequencies) < head_dim and "partial_rotary_factor" not in self.family.defaults:
            raise InvalidValue(f"partial_rotary_factor must be 1 for {self.family.name}.")
        window = own._count("sliding_window") if kind == SLIDING else None
        scaled = "query_pre_attn_scalar" in self.family.defaults
        return AttentionSpec(
            KvShape(layers, kv_heads, head_dim, heads // kv_heads, window),
            frequencies,
            math.sqrt(head_dim / own._count("query_pre_attn_scalar")) if scaled else 1,
            keys_are_values=kind == FULL and bool(own.config.get("attention_k_eq_v")),
        )

    def _overrides(self, kind: str, kinds: list[str]) -> dict[str, Any]:
        """How the layers of one kind differ from the rest of the config."""
        config = self.config
        if "per_layer_config" not in config:
            if kind != FULL or "global_head_dim" not in config:
                return {}
            heads = config.get("attention_k_eq_v") and config.get("num_global_key_value_heads")
            return {"head_dim": config["global_head_dim"]} | (
                {"num_key_value_heads": heads} if heads else {}
            )
        listed = config["per_layer_config"] or {}
        if isinstance(listed, dict):
            by_layer = {name.lstrip("0") or "0": options for name, options in listed.items()}
            first, *rest = (by_layer.get(str(n), {}) for n, own in enumerate(kinds) if own == kind)
            is_even = isinstance(first, dict) and all(options == first for options in rest)
            if is_even and first.keys() <= {"head_dim", "num_key_value_heads"}:
                return dict(first)
        raise InvalidValue(
            "per_layer_config may set only head_dim and num_key_value_heads, and alike for all "
            "layers of a type."
        )

    def _delta(self) -> DeltaShape:
        sizes = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim"
        names = (f"linear_{name}" for name in (*sizes, "conv_kernel_dim"))
        shape = DeltaShape(*(self._count(name, most=MAX_HEAD_DIM) for name in names))
        if shape.value_heads % shape.key_heads:
            raise InvalidValue("linear_num_value_heads must be a multiple of linear_num_key_heads.")
        return shape

    def _experts(self) -> ExpertSpec | None:
        config = self.config
        if "num_experts" not in self.family.defaults and not config.get("enable_moe_block"):
            return None
        count = self._count("num_local_experts" if "num_local_experts" in config else "num_experts")
        chosen = "top_k_experts" if config.get("enable_moe_block") else "num_experts_per_tok"
        return ExpertSpec(
            count,
            self._count(chosen, most=count),
            self._count("moe_intermediate_size"),
            "norm_topk_prob" not in self.family.defaults or bool(config["norm_topk_prob"]),
        )

    def _is_sparse(self, layer: int) -> bool:
        dense = self.config.get("mlp_only_layers") or []
        if not isinstance(dense, list):
            raise InvalidValue("mlp_only_layers must be a list.")
        return layer not in dense and not (layer + 1) % self._count("decoder_sparse_step", 1)

    def _mlp_size(self, borrows: bool, sparse: bool) -> int:
        if sparse and not self.config.get("enable_moe_block"):
            return self._count("shared_expert_intermediate_size", 0, least=0)
        is_double = borrows and self.config.get("use_double_wide_mlp")
        return self._count("intermediate_size") * (2 if is_double else 1)

    def _count(
        self, name: str, default: int | None = None, least: int = 1, most: int = 2**30
    ) -> int:
        value: Any = default if self.config.get(name) is None else self.config[name]
        require_integer(name, value, least, most)
        return int(value)

    def _number(self, name: str, default: float, most: float) -> float:
        value = default if self.config.get(name) is None else self.config[name]
        require_number(name, value, 0, most)
        return float(value)
