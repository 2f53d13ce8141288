"""A model's mathematics, as plain values. Every default is Llama's.

A family fills these in from its config, and reader.py builds a decoder from them.
"""

from dataclasses import dataclass
from functools import cached_property

from reprise.backends.base import Activation, CacheShape, DeltaShape, KvShape


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    """What a family's checkpoints call each weight. A part with no name is one that it lacks."""

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layers: str = "model.layers"
    # The rest are within a layer. Its mixer is attention or a recurrent layer.
    mixer_norm: str = "input_layernorm"
    mixer_post_norm: str | None = None
    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    attention_output: str = "self_attn.o_proj"
    query_norm: str | None = None
    key_norm: str | None = None
    delta_rule: str = "linear_attn"
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    mlp_post_norm: str | None = None  # With experts, it norms their sum with the shared expert.
    layer_scale: str | None = None
    # These are within an MLP or an expert.
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    # These are within a layer that has experts. Without norms of their own, they use `mlp_norm`.
    router: str = "mlp.gate"
    router_norm: str | None = None
    expert_scales: str | None = None
    experts: str = "mlp.experts"
    experts_norm: str | None = None
    experts_post_norm: str | None = None
    shared_expert: str = "mlp.shared_expert"
    shared_expert_gate: str | None = None
    shared_expert_post_norm: str | None = None


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    frequencies: tuple[float, ...]  # Of the rotation, for each pair of the dimensions that turn.
    window: int | None = None
    score_scale: float = 1  # Besides the usual 1 / sqrt(head_dim).
    qkv_bias: bool = False
    output_bias: bool = False
    value_norm: bool = False  # An RMS norm with no weights.
    keys_are_values: bool = False  # One projection makes both.
    gated: bool = False  # Each head's query comes with a gate for its output.


@dataclass(frozen=True, kw_only=True)
class ExpertSpec:
    count: int
    top_k: int
    size: int
    renormalize: bool = True  # Whether the chosen experts' weights add up to one.


@dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec | DeltaShape
    mlp_size: int  # With experts, this is the shared expert's, or 0.
    experts: ExpertSpec | None = None
    shares_kv: bool = False  # It reads the keys and values of the last layer like it that has any.


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    max_positions: int
    norm_epsilon: float
    tied_embeddings: bool
    layers: tuple[LayerSpec, ...]
    names: TensorNames
    activation: Activation = "silu"
    mlp_bias: bool = False
    gain_offset: float = 0  # What a norm adds to its stored weights.
    embedding_scale: float = 1
    per_layer_input_size: int = 0  # Of an embedding that each layer has to itself.
    logit_soft_cap: float = 0
    quantization: str | None = None  # The formats of its quantized weights, such as "Q4_K+Q6_K".
    quant_method: str | None = None  # vLLM's name for how they are stored, such as awq or gguf.

    @cached_property
    def kv_groups(self) -> dict[AttentionSpec, KvShape]:
        """Layers of like attention are cached together. Those without a window come first."""
        caching = [layer.mixer for layer in self.layers if not layer.shares_kv]
        kinds = dict.fromkeys(mixer for mixer in caching if isinstance(mixer, AttentionSpec))
        return {
            kind: KvShape(
                caching.count(kind),
                kind.kv_heads,
                kind.head_dim,
                kind.heads // kind.kv_heads,
                kind.window,
            )
            for kind in sorted(kinds, key=lambda kind: kind.window or 0)
        }

    @property
    def cache(self) -> CacheShape:
        recurrent = [layer.mixer for layer in self.layers if isinstance(layer.mixer, DeltaShape)]
        groups = tuple(self.kv_groups.values())
        return CacheShape(groups, recurrent[0] if recurrent else None, len(recurrent))

    def cache_index(self, number: int) -> int:
        """Where a layer's keys and values or its state are, among the layers of its kind."""
        mixer, so_far = self.layers[number].mixer, self.layers[: number + 1]
        return sum(layer.mixer == mixer and not layer.shares_kv for layer in so_far) - 1
