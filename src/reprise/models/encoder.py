"""The encoder, in which every position attends to all those of its sequence.

It runs a few hundred rows of one layer at a time, so that whoever drives it can do other work in
between. A sequence gives the same bits whatever others share its rows' batches.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from reprise.backends.base import (
    Activation,
    Array,
    Batch,
    HeadNorms,
    KvLayer,
    KvShape,
    LayerNorm,
    Matrix,
    Norm,
    Ops,
    RowDetails,
    Scoring,
    Tensor,
    Workspace,
)

BLOCK_SIZE = 64
Operation = Callable[[Ops, Tensor], Tensor]
Bounds = tuple[float, float]


@dataclass(frozen=True, slots=True)
class Normalize:
    norm: Norm | LayerNorm

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        if isinstance(self.norm, LayerNorm):
            return ops.layer_norm(x, self.norm)
        return ops.combine(x, norm=self.norm)


@dataclass(frozen=True, slots=True)
class Gelu:
    exact: bool

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.gelu(x, self.exact)


@dataclass(frozen=True, slots=True)
class Linear:
    """A product. Gemma 4 limits what goes in and what comes out, and norms some results."""

    matrix: Matrix
    input_bounds: Bounds | None = None
    output_bounds: Bounds | None = None
    post_norm: Norm | None = None

    def __call__(self, ops: Ops, x: Tensor, plus: Tensor | None = None) -> Tensor:
        x = ops.clamp(x, *self.input_bounds) if self.input_bounds else x
        if not (self.output_bounds or self.post_norm):
            return ops.linear(x, self.matrix, plus=plus)
        y = ops.linear(x, self.matrix)
        y = ops.clamp(y, *self.output_bounds) if self.output_bounds else y
        return ops.combine(y, norm=self.post_norm, plus=plus) if self.post_norm or plus else y


@dataclass(frozen=True, slots=True)
class Gated:
    gate: Linear
    up: Linear
    activation: Activation

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.combine(self.up(ops, x), gate=self.gate(ops, x), activation=self.activation)


def apply(operations: Sequence[Operation], ops: Ops, x: Tensor) -> Tensor:
    for operation in operations:
        x = operation(ops, x)
    return x


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Normalize
    mlp_norm: Normalize
    norms_sums: bool  # Whether each norm comes after its part and the residual, as in BERT.
    qkv: Sequence[Linear]  # Side by side.
    head_norms: HeadNorms
    shape: KvShape
    scale: float  # Of the scores, beyond dividing by sqrt(head_dim).
    output: Linear
    up: Sequence[Operation]  # The MLP, but for its last product.
    down: Linear

    def run(
        self,
        workspace: Workspace,
        batches: Sequence[Batch],
        xs: Sequence[Array],
        angles: Sequence[Array],
    ) -> Generator[None, None, list[Array]]:
        """There is one of each for each chunk of rows. All keys are stored before any is read."""
        queries, results = [], []
        for batch, *inputs in zip(batches, xs, angles, strict=True):
            queries.append(workspace.run(self._store, batch, *inputs))
            yield
        for batch, *inputs in zip(batches, xs, queries, strict=True):
            results.append(workspace.run(self._finish, batch, *inputs))
            yield
        return results

    def run_through(self, *arguments: Any) -> list[Array]:
        """`run`, with no other work in between."""
        work = self.run(*arguments)
        while True:
            try:
                next(work)
            except StopIteration as finished:
                return list(finished.value)

    def _store(self, ops: Ops, x: Tensor, angles: Tensor) -> Tensor:
        y = x if self.norms_sums else self.attention_norm(ops, x)
        parts = [project(ops, y) for project in self.qkv]
        qkv = ops.join(parts) if len(parts) > 1 else parts[0]
        return ops.store(qkv, angles, KvLayer(self.shape, 0), self.head_norms)

    def _finish(self, ops: Ops, x: Tensor, queries: Tensor) -> Tensor:
        y = ops.attend(queries, KvLayer(self.shape, 0), Scoring(self.scale, two_way=True))
        x = self.output(ops, y, x)
        if not self.norms_sums:
            return self.down(ops, apply(self.up, ops, self.mlp_norm(ops, x)), x)
        x = self.attention_norm(ops, x)
        return self.mlp_norm(ops, self.down(ops, apply(self.up, ops, x), x))


def count_blocks(lengths: Sequence[int], block_size: int = BLOCK_SIZE) -> int:
    return sum(-(-length // block_size) for length in lengths)


def cut_into_batches(
    lengths: Sequence[int], rows: int, block_size: int = BLOCK_SIZE
) -> Iterator[Batch]:
    """Sequences of these lengths lie end to end. Each batch has the next `rows` of their rows."""
    sizes = np.array(lengths)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    positions = np.arange(len(owners)) - (np.cumsum(sizes) - sizes)[owners]
    blocks = -(-sizes // block_size)
    ends = np.cumsum(blocks)
    for start in range(0, len(owners), rows):
        own, at = owners[start : start + rows], positions[start : start + rows]
        present, firsts, counts = np.unique(own, return_index=True, return_counts=True)
        yield Batch(
            tokens=[0] * len(own),
            starts=at[firsts].tolist(),
            counts=counts.tolist(),
            num_logits=[0] * len(present),
            table_sizes=blocks[present].tolist(),
            tables=[range(ends[own[0]] - blocks[own[0]], ends[own[-1]])],
            details=RowDetails.plain(at)._replace(horizons=sizes[own] - 1),
        )
