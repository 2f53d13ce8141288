"""The decoder, written once for every family and every backend."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reprise.backends.base import (
    ExpertWeights,
    Floats,
    HeadNorms,
    KvLayer,
    KvShape,
    Matrix,
    Norm,
    Ops,
    Recurrence,
    Tensor,
)


@dataclass(slots=True)
class Step:
    """What the layers of one step share."""

    ops: Ops
    embedded: Tensor
    angles: Mapping[KvShape, Tensor]
    # From the last layer that writes to the cache on, only the rows that need logits go further.
    drops_rows: bool = False

    def kept(self, x: Tensor) -> Tensor:
        """The rows of x that are still needed."""
        return self.ops.logit_rows(x) if self.drops_rows else x


@dataclass(frozen=True, slots=True)
class Output:
    """The projection that ends attention or an MLP, and the norm that some models put after it."""

    matrix: Matrix
    norm: Norm | None

    def __call__(self, ops: Ops, x: Tensor, plus: Tensor | None) -> Tensor:
        if self.norm:
            return ops.combine(ops.linear(x, self.matrix), norm=self.norm, plus=plus)
        return ops.linear(x, self.matrix, plus=plus)


@dataclass(frozen=True, slots=True)
class Attention:
    norm: Norm
    qkv: Matrix  # Just the queries, if it shares keys and values.
    head_norms: HeadNorms
    kv_layer: KvLayer
    shares_kv: bool  # Whether it reads an earlier layer's keys and values, and writes none.
    gate: Matrix | None
    output: Output

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        ops, angles = step.ops, step.angles[self.kv_layer.group]
        qkv = ops.linear(x, self.qkv, norm=self.norm)
        if self.shares_kv:
            queries = ops.rotate(qkv, step.kept(angles), self.head_norms.query)
        else:
            queries = step.kept(ops.store(qkv, angles, self.kv_layer, self.head_norms))
        x, y = step.kept(x), ops.attend(queries, self.kv_layer)
        if self.gate:
            y = ops.combine(y, gate=ops.linear(x, self.gate, norm=self.norm))
        return self.output(ops, y, x)


@dataclass(frozen=True, slots=True)
class DeltaRule:
    norm: Norm
    inputs: Matrix
    layer: int
    recurrence: Recurrence
    output: Output

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        ops = step.ops
        y = ops.recur(ops.linear(x, self.inputs, norm=self.norm), self.layer, self.recurrence)
        return self.output(ops, step.kept(y), step.kept(x))


@dataclass(frozen=True, slots=True)
class Mlp:
    norm: Norm
    gate_up: Matrix
    down: Output
    output_gate: Matrix | None = None  # Scales the result of a shared expert.

    def __call__(self, ops: Ops, x: Tensor, plus: Tensor | None) -> Tensor:
        y = ops.linear(x, self.gate_up, norm=self.norm)
        if self.output_gate:
            y = ops.combine(y, gate=ops.linear(x, self.output_gate, norm=self.norm))
        return self.down(ops, y, plus)


@dataclass(frozen=True, slots=True)
class Router:
    """Chooses each row's experts, and weighs them."""

    norm: Norm
    matrix: Matrix
    top_k: int
    renormalize: bool  # Whether the weights are a softmax over the chosen experts, or over all.
    scales: Floats  # For each expert's weight.

    def __call__(self, ops: Ops, x: Tensor) -> tuple[Tensor, Tensor]:
        scores = ops.linear(x, self.matrix, norm=self.norm)
        chosen = ops.top_k(scores, self.top_k)
        among = chosen if self.renormalize else None
        return chosen, ops.softmax(scores, chosen, among, self.scales)


@dataclass(frozen=True, slots=True)
class Experts:
    router: Router
    norm: Norm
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
    gate: Matrix
    output: Output

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        ops = step.ops
        own = ops.combine(step.kept(ops.embed(self.table)), scale=math.sqrt(self.size))
        common = ops.linear(step.kept(step.embedded), self.projection)
        both = ops.combine(common, norm=self.norm, plus=own, scale=math.sqrt(0.5))
        y = ops.combine(both, gate=ops.linear(x, self.gate), activation="gelu")
        return self.output(ops, y, x)


@dataclass(frozen=True, slots=True)
class Layer:
    mixer: Attention | DeltaRule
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
    frequencies: Mapping[KvShape, Floats]
    layers: Sequence[Layer]
    last_caching_layer: int

    def __call__(self, ops: Ops) -> Tensor:
        angles = {group: ops.angles(frequencies) for group, frequencies in self.frequencies.items()}
        step = Step(ops, ops.embed(self.embedding), angles)
        x = _scaled(ops, step.embedded, self.embedding_scale)
        for number, layer in enumerate(self.layers):
            step.drops_rows = number >= self.last_caching_layer
            x = layer(step, x)
        return x


@dataclass(frozen=True, slots=True)
class Head:
    """From hidden states to logits."""

    norm: Norm
    matrix: Matrix
    soft_cap: float

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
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
