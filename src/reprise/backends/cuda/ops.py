"""The decoder's operations, as kernel launches."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from triton import cdiv

from reprise.backends.base import (
    Activation,
    ExpertGroups,
    ExpertWeights,
    FeatureShape,
    Floats,
    HeadNorms,
    KvLayer,
    LayerNorm,
    Norm,
    Recurrence,
    Scoring,
)
from reprise.backends.cuda.adapters import CudaAdapters
from reprise.backends.cuda.attention import Attention
from reprise.backends.cuda.kernels import delta, encoder, experts, rows, store
from reprise.backends.cuda.kernels.linear import Tile
from reprise.backends.cuda.kernels.pages import padded
from reprise.backends.cuda.launch import launch
from reprise.backends.cuda.packing import Matrix
from reprise.backends.cuda.products import Choices, Products
from reprise.backends.cuda.step import DeviceRows, Step, Tensor

_CHUNK = 4096  # The most of a row that a program holds at once, unless it must hold all.
_ROWS = 16  # For the kernels that take several rows, or several of a state's values, at once.
_EMBEDDED_COLUMNS = 256


class Launcher:
    """The GPU's `Ops`. Sums and residuals are float32, and a product's inputs are narrowed."""

    def __init__(self, step: Step) -> None:
        self.max_rows = {step.all: 0, step.with_logits: 0}
        self.products = Products(step.device, step.tuning, step.limit)
        self._attention = Attention(step)
        self._device, self._step, self._cache = step.device, step, step.cache
        self._vectors: dict[int, tuple[NDArray[Any], torch.Tensor]] = {}
        self._heads: dict[int, torch.Tensor] = {}  # As choices: each row goes through them all.

    def embed(self, table: Matrix) -> Tensor:
        step, (part,) = self._step, table.parts
        out = self._new(step.all, part.shape.inputs, torch.float32)
        launch(
            rows.embed,
            (cdiv(len(out.data), _ROWS), cdiv(out.width, _EMBEDDED_COLUMNS)),
            *(step.all.count, step.tokens, step.drawn, part.planes, part.orders, out.data),
            *(part.shape, part.format, _ROWS, _EMBEDDED_COLUMNS),
            num_warps=8,
        )
        return out

    def feed(self, x: Tensor | None, shape: FeatureShape, part: int) -> Tensor:
        step, out = self._step, self._new(self._step.all, shape.width, torch.float32)
        features = step.features(shape)[:, part * shape.width :]
        inputs = x and x.data, step.is_fed, features
        self._by_row(encoder.feed, out, *inputs, out.data, out.width, features.stride(0))
        return out

    def angles(
        self, frequencies: Floats, magnitude: float = 1, axes: NDArray[np.int32] | None = None
    ) -> Tensor:
        every, half = self._step.all, len(frequencies)
        out = self._new(every, 2 * half, torch.float32)
        inputs = (
            every.positions,
            self._vector(frequencies),
            float(magnitude),
            self._vector(axes),
            self._step.shifts,
        )
        self._by_row(rows.angles, out, *inputs, out.data, half, padded(half))
        return out

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        out, own = (
            self._new(x.rows, x.width, torch.float32),
            map(self._vector, (norm.gain, norm.bias)),
        )
        self._by_row(encoder.layer_norm, out, x.data, *own, norm.epsilon, out.data, x.width)
        return out

    def gelu(self, x: Tensor, exact: bool) -> Tensor:
        return self._pointwise(x, "exact_gelu" if exact else "gelu")

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        return self._pointwise(x, "clamp", low, high)

    def linear(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, plus: Tensor | None = None
    ) -> Tensor:
        tile = self.products.tile(len(x.data), matrix)
        return self._multiply(self._narrowed(x, norm), matrix, tile, plus)

    def adapt(self, x: Tensor, adapters: CudaAdapters, norm: Norm | None, plus: Tensor) -> Tensor:
        downs, ups, slots = adapters.downs, adapters.ups, Tensor(x.rows.adapters[:, None], x.rows)
        choices = self.products.group(slots, downs.parts[0].shape.members)
        tile = self.products.tile(len(x.data), downs, ups)
        inner = self._multiply(self._narrowed(x, norm), downs, tile, choices=choices)
        return self._multiply(self._narrowed(inner), ups, tile, plus, choices)

    def linear_by_head(self, x: Tensor, matrices: Matrix) -> Tensor:
        heads = matrices.parts[0].shape.members
        if heads not in self._heads:
            each = torch.arange(heads, dtype=torch.int32, device=self._device.place)
            self._heads[heads] = each.repeat(self._step.limit, 1)
        choices = self.products.group(Tensor(self._heads[heads], x.rows), heads)
        tile = self.products.tile(len(x.data), matrices)
        return self._multiply(self._narrowed(x), matrices, tile, choices=choices)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        out = self._new(parts[0].rows, sum(part.width for part in parts), torch.float32)
        torch.cat([part.data for part in parts], dim=1, out=out.data)
        return out

    def combine(
        self,
        x: Tensor,
        *,
        norm: Norm | None = None,
        gate: Tensor | None = None,
        activation: Activation = "sigmoid",
        plus: Tensor | None = None,
        scale: float = 1,
        cap: float = 0,
        out: Tensor | None = None,
    ) -> Tensor:
        """A cap overwrites x. Only logits have one, and a second copy would take gigabytes."""
        out = out or (x if cap else self._new(x.rows, x.width, torch.float32))
        chunk = padded(x.width if norm else min(x.width, _CHUNK))
        launch(
            rows.combine,
            (len(x.data), cdiv(x.width, chunk)),
            *(x.rows.count, x.data, *self._norms(norm), gate and gate.data, plus and plus.data),
            *(float(scale), float(cap) or None, out.data),
            *(x.width, chunk, gate and gate.width, activation),
            num_warps=8,
        )
        return out

    def store(self, qkv: Tensor, angles: Tensor, kv_layer: KvLayer, norms: HeadNorms) -> Tensor:
        shape = kv_layer.group
        queries = self._new(qkv.rows, shape.heads * shape.group * shape.head_dim)
        launch(
            store.store,
            (len(qkv.data), shape.heads),
            *(qkv.rows.count, *self._places(kv_layer), qkv.data, angles.data, *self._norms(*norms)),
            *(queries.data, *self._cache.pages(kv_layer), self.spread(angles.width)),
            num_warps=2,
        )
        return queries

    def rotate(self, queries: Tensor, angles: Tensor, norm: Norm | None) -> Tensor:
        out, dim = self._new(queries.rows, queries.width), angles.width
        inputs = queries.data, angles.data, *self._norms(norm)
        self._by_row(store.rotate, out, *inputs, out.data, out.width // dim, dim, self.spread(dim))
        return out

    def store_latent(self, keys: Tensor, angles: Tensor, kv_layer: KvLayer, norm: Norm) -> None:
        inputs = *self._places(kv_layer), keys.data, angles.data, *self._norms(norm)
        pages = self._cache.pages(kv_layer)
        self._by_row(store.store_latent, keys, *inputs, *pages, self.spread(angles.width))

    def spread(self, dim: int) -> int:
        """Over how many numbers a key's outliers are spread, which eight bits could not hold."""
        return math.gcd(dim // 2, 64) if self._cache.dtype == torch.int8 else 1

    def attend(
        self,
        queries: Tensor,
        kv_layer: KvLayer,
        scoring: Scoring,
        *,
        sinks: Floats | None = None,
        turned: Tensor | None = None,
    ) -> Tensor:
        if scoring.growth:
            queries, turned = self._grown(queries, scoring), turned and self._grown(turned, scoring)
        out, own = self._new(queries.rows, queries.width), self._vector(sinks)
        self._attention.attend(self._narrowed(queries), turned, kv_layer, scoring, own, out.data)
        return out

    def top_k(
        self, scores: Tensor, count: int, biases: Floats | None, groups: ExpertGroups
    ) -> Tensor:
        out, inputs = (
            self._new(scores.rows, count, torch.int32),
            (scores.data, self._vector(biases)),
        )
        self._by_row(experts.top_k, out, *inputs, out.data, scores.width, count, *groups, warps=1)
        return out

    def weigh(
        self, scores: Tensor, columns: Tensor, by_sigmoid: bool, renormalize: bool, scales: Floats
    ) -> Tensor:
        out = self._new(scores.rows, columns.width, torch.float32)
        inputs = scores.data, columns.data, self._vector(scales), out.data, scores.width
        self._by_row(experts.weigh, out, *inputs, out.width, by_sigmoid, renormalize, warps=1)
        return out

    def experts(
        self,
        x: Tensor,
        matrices: ExpertWeights,
        chosen: Tensor,
        weights: Tensor,
        norm: Norm | None,
        plus: Tensor | None,
    ) -> Tensor:
        choices = self.products.group(chosen, matrices.downs.parts[0].shape.members)
        tile, out = (
            self.products.tile(len(x.data), *matrices),
            self._new(x.rows, x.width, torch.float32),
        )
        inner = self._multiply(self._narrowed(x, norm), matrices.gate_ups, tile, choices=choices)
        results = self._multiply(inner, matrices.downs, tile, choices=choices)
        chunk = padded(min(x.width, _CHUNK // 4))
        launch(
            experts.mix,
            (len(x.data), cdiv(x.width, chunk)),
            *(x.rows.count, results.data, weights.data, plus and plus.data, out.data),
            *(x.width, chosen.width, chunk),
        )
        return out

    def recur(self, x: Tensor, layer: int, weights: Recurrence) -> Tensor:
        own, plans, states = self._cache.shape.delta, self._step.plans, self._cache.state(layer)
        assert own
        shape = delta.Shape(*own, own.channels, x.width, self._cache.layout.state // 4)
        convolved = self._new(x.rows, own.channels, torch.float32).data
        answers = self._new(x.rows, own.values, torch.float32).data
        sequences, out = len(x.data), self._new(x.rows, own.values)  # At most one for each row.
        launch(
            delta.convolve,
            (sequences, 2 * own.key_heads + own.value_heads),
            *(plans, x.data, self._vector(weights.filter), states, convolved, shape, _ROWS),
            num_warps=8,
        )
        decay = self._vector(weights.rates), self._vector(weights.step_bias)
        launch(
            delta.recur,
            (sequences, own.value_heads, cdiv(own.value_dim, _ROWS)),
            *(plans, x.data, convolved, *decay, states, answers, shape, _ROWS),
            num_warps=2,
        )
        norm = self._norms(weights.norm)
        self._by_row(delta.gate_heads, out, answers, x.data, *norm, out.data, shape)
        return out

    def logit_rows(self, x: Tensor) -> Tensor:
        if x.rows is self._step.with_logits:
            return x
        out = self._new(self._step.with_logits, x.width, x.data.dtype)
        inputs = self._step.logit_row_numbers, x.data
        self._by_row(rows.select, out, *inputs, out.data, out.width, padded(out.width))
        return out

    def _multiply(
        self,
        x: Tensor,
        matrix: Matrix,
        tile: Tile,
        plus: Tensor | None = None,
        choices: Choices | None = None,
    ) -> Tensor:
        """With choices, a row of the result holds those of its choices, side by side."""
        if matrix.separate_gate:
            halves = (Matrix([part], matrix.name) for part in matrix.parts)
            gates, ups = (self._multiply(x, half, tile, choices=choices) for half in halves)
            out = self._new(x.rows, ups.width)
            return self.combine(ups, gate=gates, activation=matrix.separate_gate, out=out)
        widths, each = (
            [part.width for part in matrix.parts],
            choices.chosen.shape[1] if choices else 1,
        )
        dtype = self._device.dtype if matrix.parts[0].shape.gate else torch.float32
        out = self._new(x.rows, each * sum(widths), dtype)
        columns = out.data.view(-1, sum(widths)).split(widths, 1)
        added = plus.data.split(widths, 1) if plus else [None] * len(widths)
        for part, own, own_plus in zip(matrix.parts, columns, added, strict=True):
            self.products.multiply(x, part, tile, own, own_plus, choices)
        return out

    def _pointwise(self, x: Tensor, function: str, low: float = 0.0, high: float = 0.0) -> Tensor:
        out = self._new(x.rows, x.width, torch.float32)
        self._by_row(encoder.pointwise, out, x.data, low, high, out.data, x.width, function)
        return out

    def _grown(self, queries: Tensor, by: Scoring) -> Tensor:
        out = self._new(queries.rows, queries.width)
        inputs = queries.rows.positions, queries.data, float(by.growth), by.period
        self._by_row(rows.grow, out, *inputs, out.data, out.width, _CHUNK)
        return out

    def _narrowed(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        if not norm and x.data.dtype == self._device.dtype:
            return x
        return self.combine(x, norm=norm, out=self._new(x.rows, x.width))

    def _new(self, own: DeviceRows, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return Tensor(self._device.empty(self.max_rows[own], width, dtype=dtype), own)

    def _by_row(self, kernel: Any, like: Tensor, *arguments: object, warps: int = 8) -> None:
        launch(kernel, (len(like.data),), like.rows.count, *arguments, num_warps=warps)

    def _places(self, kv_layer: KvLayer) -> tuple[torch.Tensor, ...]:
        """What tells a kernel where in the cache each row belongs."""
        every = self._step.all
        return every.positions, every.table_starts, self._step.tables[kv_layer.group]

    def _norms(self, *norms: Norm | None) -> tuple[object, ...]:
        """Each one's gain, and then the epsilon that they share."""
        epsilon = next((norm.epsilon for norm in norms if norm), 0.0)
        return *(norm and self._vector(norm.gain) for norm in norms), epsilon

    def _vector(self, values: NDArray[Any] | None) -> torch.Tensor | None:
        """Uploaded at its first use, which comes before any graph is captured."""
        if values is None:
            return None
        if id(values) not in self._vectors:
            self._vectors[id(values)] = values, torch.tensor(values, device=self._device.place)
        return self._vectors[id(values)][1]
