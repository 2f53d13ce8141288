"""The decoder, written once for every family and every backend."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reprise.backends.base import (
    Floats,
    HeadNorms,
    KvShape,
    Matrix,
    Mixture,
    Norm,
    Ops,
    Recurrence,
    Site,
    Tensor,
)


@dataclass(slots=True)
class Step:
    """What the layers of one step share."""

    ops: Ops
    embedded: Tensor
    angles: Mapping[KvShape, Tensor]
    # From the last layer that writes to the cache on, only the rows that need logits go further.
    is_ending: bool = False

    def kept(self, x: Tensor) -> Tensor:
        return self.ops.scored(x) if self.is_ending else x


@dataclass(frozen=True, slots=True)
class Output:
    """The last product of a part of a layer."""

    matrix: Matrix
    norm: Norm | None

    def __call__(self, ops: Ops, x: Tensor, plus: Tensor | None) -> Tensor:
        if self.norm:
            return ops.combine(ops.linear(x, self.matrix), norm=self.norm, plus=plus)
        return ops.linear(x, self.matrix, plus=plus)


@dataclass(frozen=True, slots=True)
class Attention:
    norm: Norm
    qkv: Matrix  # Just the queries, if it borrows.
    head_norms: HeadNorms
    site: Site
    borrows: bool
    gate: Matrix | None
    output: Output

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        ops, angles = step.ops, step.angles[self.site.group]
        qkv = ops.linear(x, self.qkv, norm=self.norm)
        if self.borrows:
            queries = ops.rotate(qkv, step.kept(angles), self.head_norms.query)
        else:
            queries = step.kept(ops.store(qkv, angles, self.site, self.head_norms))
        x, y = step.kept(x), ops.attend(queries, self.site)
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
    share: Matrix | None = None  # Of the result that is used, if it stands beside experts.

    def __call__(self, ops: Ops, x: Tensor, plus: Tensor | None) -> Tensor:
        y = ops.linear(x, self.gate_up, norm=self.norm)
        if self.share:
            y = ops.combine(y, gate=ops.linear(x, self.share, norm=self.norm))
        return self.down(ops, y, plus)


@dataclass(frozen=True, slots=True)
class Experts:
    router_norm: Norm
    router: Matrix
    norm: Norm
    mixture: Mixture
    post_norm: Norm | None

    def __call__(self, ops: Ops, x: Tensor, plus: Tensor | None) -> Tensor:
        scores = ops.linear(x, self.router, norm=self.router_norm)
        if not self.post_norm:
            return ops.experts(x, scores, self.mixture, self.norm, plus)
        y = ops.experts(x, scores, self.mixture, self.norm, None)
        return ops.combine(y, norm=self.post_norm, plus=plus)


@dataclass(frozen=True, slots=True)
class LayerInput:
    """An embedding of the token that is one layer's own."""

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
    branches: Sequence[Mlp | Experts]  # Which add up.
    post_norm: Norm | None  # Of their sum.
    own_input: LayerInput | None
    scale: float

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        ops, x = step.ops, self.mixer(step, x)
        total = None if self.post_norm else x
        for branch in self.branches:
            total = branch(ops, x, total)
        x = ops.combine(total, norm=self.post_norm, plus=x) if self.post_norm else total
        if self.own_input:
            x = self.own_input(step, x)
        return _scaled(ops, x, self.scale)


@dataclass(frozen=True, slots=True)
class Decoder:
    embedding: Matrix
    embedding_scale: float
    frequencies: Mapping[KvShape, Floats]
    layers: Sequence[Layer]
    last_writer: int
    final_norm: Norm
    head: Matrix
    logit_cap: float

    def forward(self, ops: Ops) -> Tensor:
        """The logits of a step's scored rows."""
        angles = {group: ops.angles(own) for group, own in self.frequencies.items()}
        step = Step(ops, ops.embed(self.embedding), angles)
        x = _scaled(ops, step.embedded, self.embedding_scale)
        for number, layer in enumerate(self.layers):
            step.is_ending = number >= self.last_writer
            x = layer(step, x)
        logits = ops.linear(x, self.head, norm=self.final_norm)
        return ops.combine(logits, cap=self.logit_cap) if self.logit_cap else logits


def _scaled(ops: Ops, x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else ops.combine(x, scale=scale)
