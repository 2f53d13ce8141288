"""The decoder, written once for every family and every backend."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from reprise.backends.base import (
    Activation,
    Adapters,
    ExpertGroups,
    ExpertWeights,
    FeatureShape,
    Floats,
    HeadNorms,
    KvLayer,
    Matrices,
    Matrix,
    Norm,
    Ops,
    Recurrence,
    Scoring,
    Tensor,
)


@dataclass(frozen=True, slots=True, eq=False)
class Rotary:
    """Layers that turn alike share one."""

    frequencies: Floats
    magnitude: float
    axes: NDArray[np.int32] | None


@dataclass(slots=True)
class Step:
    """What the layers of one step share."""

    ops: Ops
    embedded: Tensor
    # From the last layer that writes to the cache on, only the rows that need logits go further.
    drops_rows: bool = False
    _angles: dict[Rotary, Tensor] = field(default_factory=dict)

    def kept(self, x: Tensor) -> Tensor:
        """The rows of x that are still needed."""
        return self.ops.logit_rows(x) if self.drops_rows else x

    def angles(self, rotary: Rotary) -> Tensor:
        if rotary not in self._angles:
            self._angles[rotary] = self.ops.angles(
                rotary.frequencies, rotary.magnitude, rotary.axes
            )
        return self._angles[rotary]


@dataclass(frozen=True, slots=True)
class Projection:
    """A product, what adapters add to it, and the norm that some models put after it."""

    matrix: Matrix
    post_norm: Norm | None = None
    adapters: Adapters | None = None

    def __call__(
        self, ops: Ops, x: Tensor, plus: Tensor | None = None, norm: Norm | None = None
    ) -> Tensor:
        y = ops.linear(x, self.matrix, norm=norm, plus=None if self.post_norm else plus)
        y = ops.adapt(x, self.adapters, norm, y) if self.adapters else y
        return ops.combine(y, norm=self.post_norm, plus=plus) if self.post_norm else y


@dataclass(frozen=True, slots=True)
class Gated:
    """A gated product in two halves, since adapters add to each before the activation."""

    gate: Projection
    up: Projection
    activation: Activation

    def __call__(self, ops: Ops, x: Tensor, norm: Norm | None = None) -> Tensor:
        gate, up = self.gate(ops, x, norm=norm), self.up(ops, x, norm=norm)
        return ops.combine(up, gate=gate, activation=self.activation)


@dataclass(frozen=True, slots=True)
class Attention:
    norm: Norm | None
    qkv: Sequence[Projection]  # Side by side. Just the queries, if it shares keys and values.
    head_norms: HeadNorms
    rotary: Rotary
    kv_layer: KvLayer
    shares_kv: bool  # Whether it reads an earlier layer's keys and values, and writes none.
    scoring: Scoring
    sinks: Floats | None
    gate: Projection | None
    output: Projection

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        ops, angles = step.ops, step.angles(self.rotary)
        parts = [project(ops, x, norm=self.norm) for project in self.qkv]
        qkv = ops.join(parts) if len(parts) > 1 else parts[0]
        if self.shares_kv:
            queries = ops.rotate(qkv, step.kept(angles), self.head_norms.query)
        else:
            queries = step.kept(ops.store(qkv, angles, self.kv_layer, self.head_norms))
        x, y = step.kept(x), ops.attend(queries, self.kv_layer, self.scoring, sinks=self.sinks)
        if self.gate:
            y = ops.combine(y, gate=self.gate(ops, x, norm=self.norm))
        return self.output(ops, y, x)


@dataclass(frozen=True, slots=True)
class LatentAttention:
    """The heads' keys and values are never made, and the cache holds only the latent.

    A head's key is K @ latent, so its score is (K.T @ query) . latent. Its value is V @ latent, so
    its result is V @ (the weighted sum of the latents).
    """

    norm: Norm | None
    keys: Projection  # The latent, and the part of the keys that turns.
    latent_norm: Norm
    narrow_queries: Projection | None
    query_norm: Norm | None  # Of that product, or else of the layer's input.
    still_queries: Projection
    turned_queries: Projection
    into_latent: Matrices  # K.T, for each head.
    out_of_latent: Matrices  # V, for each head.
    rotary: Rotary
    kv_layer: KvLayer
    scoring: Scoring
    output: Projection

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        ops, angles, norm = step.ops, step.angles(self.rotary), self.query_norm
        keys = self.keys(ops, x, norm=self.norm)
        ops.store_latent(keys, angles, self.kv_layer, self.latent_norm)
        x = step.kept(x)
        y = self.narrow_queries(ops, x, norm=self.norm) if self.narrow_queries else x
        still = ops.linear_by_head(self.still_queries(ops, y, norm=norm), self.into_latent)
        turned = ops.rotate(self.turned_queries(ops, y, norm=norm), step.kept(angles), None)
        y = ops.attend(still, self.kv_layer, self.scoring, turned=turned)
        return self.output(ops, ops.linear_by_head(y, self.out_of_latent), x)


@dataclass(frozen=True, slots=True)
class DeltaRule:
    norm: Norm | None
    inputs: Projection
    layer: int
    recurrence: Recurrence
    output: Projection

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        ops = step.ops
        y = ops.recur(self.inputs(ops, x, norm=self.norm), self.layer, self.recurrence)
        return self.output(ops, step.kept(y), step.kept(x))


@dataclass(frozen=True, slots=True)
class Mlp:
    norm: Norm | None
    gate_up: Projection | Gated
    down: Projection
    output_gate: Projection | None = None  # Scales the result of a shared expert.

    def __call__(self, ops: Ops, x: Tensor, plus: Tensor | None) -> Tensor:
        y = self.gate_up(ops, x, norm=self.norm)
        if self.output_gate:
            y = ops.combine(y, gate=self.output_gate(ops, x, norm=self.norm))
        return self.down(ops, y, plus)


@dataclass(frozen=True, slots=True)
class Router:
    """Chooses each row's experts, and weighs them."""

    norm: Norm | None
    matrix: Matrix
    top_k: int
    ranking_biases: Floats | None
    groups: ExpertGroups
    by_sigmoid: bool
    renormalize: bool
    scales: Floats  # For each expert's weight.

    def __call__(self, ops: Ops, x: Tensor) -> tuple[Tensor, Tensor]:
        scores = ops.linear(x, self.matrix, norm=self.norm)
        chosen = ops.top_k(scores, self.top_k, self.ranking_biases, self.groups)
        return chosen, ops.weigh(scores, chosen, self.by_sigmoid, self.renormalize, self.scales)


@dataclass(frozen=True, slots=True)
class Experts:
    router: Router
    norm: Norm | None
    matrices: ExpertWeights
    post_norm: Norm | None

    def __call__(self, ops: Ops, x: Tensor, plus: Tensor | None) -> Tensor:
        chosen, weights = self.router(ops, x)
        if not self.post_norm:
            return ops.experts(x, self.matrices, chosen, weights, self.norm, plus)
        y = ops.experts(x, self.matrices, chosen, weights, self.norm, None)
        return ops.combine(y, norm=self.post_norm, plus=plus)


@dataclass(frozen=True, slots=True)
class PerLayerInput:
    """Gemma 4's per-layer embedding: each layer looks the token up in a table of its own."""

    table: Matrix
    size: int
    projection: Matrix  # Of the common embedding.
    norm: Norm
    gate: Projection
    output: Projection

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        ops = step.ops
        own = ops.combine(step.kept(ops.embed(self.table)), scale=math.sqrt(self.size))
        common = ops.linear(step.kept(step.embedded), self.projection)
        both = ops.combine(common, norm=self.norm, plus=own, scale=math.sqrt(0.5))
        y = ops.combine(both, gate=self.gate(ops, x), activation="gelu")
        return self.output(ops, y, x)


@dataclass(frozen=True, slots=True)
class Layer:
    mixer: Attention | LatentAttention | DeltaRule
    feed_forwards: Sequence[Mlp | Experts]  # Their results add up.
    post_norm: Norm | None  # Of their sum.
    per_layer_input: PerLayerInput | None
    scale: float

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        ops, x = step.ops, self.mixer(step, x)
        total = None if self.post_norm else x
        for feed_forward in self.feed_forwards:
            total = feed_forward(ops, x, total)
        x = ops.combine(total, norm=self.post_norm, plus=x) if self.post_norm else total
        if self.per_layer_input:
            x = self.per_layer_input(step, x)
        return _scaled(ops, x, self.scale)


@dataclass(frozen=True, slots=True)
class Body:
    """From tokens to hidden states."""

    embedding: Matrix
    embedding_scale: float
    layers: Sequence[Layer]
    last_caching_layer: int
    features: FeatureShape | None  # If it reads pictures.

    def __call__(self, ops: Ops) -> Tensor:
        embedded, features = ops.embed(self.embedding), self.features
        step = Step(ops, ops.feed(embedded, features, 0) if features else embedded)
        x = _scaled(ops, step.embedded, self.embedding_scale)
        for number, layer in enumerate(self.layers):
            step.drops_rows = number >= self.last_caching_layer
            x = layer(step, x)
            if features and number + 1 < features.parts:
                x = ops.combine(x, plus=step.kept(ops.feed(None, features, number + 1)))
        return x


@dataclass(frozen=True, slots=True)
class Head:
    """From hidden states to logits. Without a matrix, it just norms them."""

    norm: Norm
    matrix: Matrix | None
    soft_cap: float

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        if self.matrix is None:
            return ops.combine(x, norm=self.norm)
        logits = ops.linear(x, self.matrix, norm=self.norm)
        return ops.combine(logits, cap=self.soft_cap) if self.soft_cap else logits


@dataclass(frozen=True, slots=True)
class Decoder:
    body: Body
    head: Head

    def forward(self, ops: Ops) -> Tensor:
        """The logits of the rows that want them."""
        return self.head(ops, self.body(ops))


def _scaled(ops: Ops, x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else ops.combine(x, scale=scale)
