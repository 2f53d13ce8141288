"""A model's mathematics, as plain values. Every default is Llama's.

A family fills these in from its config, and reader/ builds a decoder from them.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from reprise.backends.base import Activation, CacheShape, DeltaShape, ExpertGroups, KvShape, Scoring


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    """What a family's checkpoints call each weight. A part with no name is one that it lacks."""

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layers: str = "model.layers"
    # The rest are within a layer. Its mixer is attention or a recurrent layer.
    mixer_norm: str | None = "input_layernorm"
    mixer_post_norm: str | None = None
    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    qkv: str | None = None  # Those three as one matrix.
    attention_output: str = "self_attn.o_proj"
    query_norm: str | None = None
    key_norm: str | None = None
    sinks: str | None = None
    latent_attention: str = "self_attn"
    delta_rule: str = "linear_attn"
    delta_inputs_by_head: bool = False  # Whether they are two matrices, sorted by key head.
    mlp_norm: str | None = "post_attention_layernorm"
    mlp: str = "mlp"
    mlp_post_norm: str | None = None  # With experts, it norms their sum with the shared expert.
    layer_scale: str | None = None
    # These are within an MLP or an expert.
    gate: str = "gate_proj"
    up: str = "up_proj"
    gate_up: str | None = None  # Those two as one matrix.
    down: str = "down_proj"
    # These are within a layer that has experts. Without norms of their own, they use `mlp_norm`.
    router: str = "mlp.gate"
    router_norm: str | None = None
    ranking_biases: str | None = None  # They choose the experts, but do not weigh them.
    expert_scales: str | None = None
    experts: str = "mlp.experts"
    # Within that, unless each expert has tensors of its own: those that hold all the experts.
    all_gate_ups: str = "gate_up_proj"
    all_downs: str = "down_proj"
    all_interleaved: bool = False  # Whether they are [input][output], with gates and ups in turn.
    experts_norm: str | None = None
    experts_post_norm: str | None = None
    shared_expert: str = "mlp.shared_expert"
    shared_expert_gate: str | None = None
    shared_expert_post_norm: str | None = None


@dataclass(frozen=True)
class Rotation:
    frequencies: tuple[float, ...]  # For each pair of the dimensions that turn, a head's first.
    magnitude: float = 1  # By which those dimensions grow.
    interleaved: bool = False  # Whether a pair are neighbours, and not half of them apart.


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rotation: Rotation
    window: int | None = None
    scoring: Scoring = Scoring()  # noqa: RUF009
    qkv_bias: bool = False
    output_bias: bool = False
    wide_norms: bool = False  # Whether queries and keys are normed over all their heads at once.
    value_norm: bool = False  # An RMS norm with no weights.
    keys_are_values: bool = False  # One projection makes both.
    gated: bool = False  # Each head's query comes with a gate for its output.

    @property
    def kv_shape(self) -> KvShape:
        return KvShape(1, self.kv_heads, self.head_dim, self.heads // self.kv_heads, self.window)


@dataclass(frozen=True, kw_only=True)
class LatentSpec:
    """Attention whose heads' keys and values are all linear in one short vector, the latent.

    Only the end of a key turns. That part is made beside the latent, and is the same for all heads.
    """

    heads: int
    rank: int  # The latent's size.
    query_rank: int  # Of a narrow product before the queries', or 0.
    still_dim: int
    turned_dim: int
    value_dim: int
    rotation: Rotation
    scoring: Scoring
    bias: bool

    @property
    def kv_shape(self) -> KvShape:
        return KvShape(1, 1, self.rank, self.heads, turned_dim=self.turned_dim)


@dataclass(frozen=True, kw_only=True)
class ExpertSpec:
    count: int
    top_k: int
    size: int
    groups: ExpertGroups = ExpertGroups()  # noqa: RUF009
    by_sigmoid: bool = False  # Whether the router's weights are sigmoids, or a softmax.
    renormalize: bool = True  # Whether the chosen experts' weights add up to one,
    scale: float = 1  # before they are multiplied by this.


# What a decoder gives for a row: the next token's logits, its hidden state, or one number.
Output = Literal["logits", "hidden", "score"]
Mixer = AttentionSpec | LatentSpec | DeltaShape


@dataclass(frozen=True)
class LayerSpec:
    mixer: Mixer
    mlp_size: int  # With experts, this is the shared expert's, or 0.
    experts: ExpertSpec | None = None
    shares_kv: bool = False  # It reads the keys and values of the last layer like it that has any.


@dataclass(frozen=True, kw_only=True)
class FeedSpec:
    """How a decoder takes a picture's features."""

    token: int = 0  # What any table is asked for at their positions.
    deep_layers: int = 0  # So many of the first layers add features of their own to their output.
    # In which layers a picture's positions all attend to each other.
    two_way: Literal["none", "sliding", "all"] = "none"
    axes: tuple[int, ...] = ()  # Which of time, height and width each rotary frequency follows.


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    max_positions: int
    short_context: int = 0  # With LongRoPE: a longer context needs its other frequencies.
    norm_epsilon: float
    tied_embeddings: bool
    layers: tuple[LayerSpec, ...]
    names: TensorNames
    # transformers 5 renames some families' experts and routers as it loads them, and may save that.
    newer_names: TensorNames | None = None
    activation: Activation = "silu"
    mlp_bias: bool = False  # Of experts and their router too.
    gain_offset: float = 0  # What a norm adds to its stored weights.
    embedding_scale: float = 1
    per_layer_input_size: int = 0  # Of an embedding that each layer has to itself.
    output: Output = "logits"
    logit_scale: float = 1
    logit_soft_cap: float = 0
    draft_layers: int = 0  # A checkpoint may have them after its own. They are not used.
    feed: FeedSpec | None = None  # If it is to read pictures.
    quantization: str | None = None  # The formats of its quantized weights, such as "Q4_K+Q6_K".
    quant_method: str | None = None  # vLLM's name for how they are stored, such as awq or gguf.

    @property
    def attentions(self) -> list[AttentionSpec | LatentSpec]:
        return [layer.mixer for layer in self.layers if not isinstance(layer.mixer, DeltaShape)]

    @cached_property
    def kv_groups(self) -> dict[KvShape, KvShape]:
        """By the shape of one layer. Like layers are cached together, those with a window last."""
        caching = [_cached(layer.mixer) for layer in self.layers if not layer.shares_kv]
        shapes = dict.fromkeys(shape for shape in caching if isinstance(shape, KvShape))
        return {
            shape: replace(shape, layers=caching.count(shape))
            for shape in sorted(shapes, key=lambda shape: shape.window or 0)
        }

    @property
    def cache(self) -> CacheShape:
        recurrent = [layer.mixer for layer in self.layers if isinstance(layer.mixer, DeltaShape)]
        groups = tuple(self.kv_groups.values())
        return CacheShape(groups, recurrent[0] if recurrent else None, len(recurrent))

    def cache_index(self, number: int) -> int:
        """Where a layer's keys and values or its state are, among the layers of its kind."""
        own, so_far = _cached(self.layers[number].mixer), self.layers[: number + 1]
        return sum(_cached(layer.mixer) == own and not layer.shares_kv for layer in so_far) - 1


def _cached(mixer: Mixer) -> KvShape | DeltaShape:
    return mixer if isinstance(mixer, DeltaShape) else mixer.kv_shape
