"""The decoder's operations, as kernel launches."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from triton import cdiv, next_power_of_2

from reprise.backends.base import Floats, Norm
from reprise.backends.cuda import step as steps
from reprise.backends.cuda.device import Device
from reprise.backends.cuda.kernels import attention, draw, linear, rows, store
from reprise.backends.cuda.step import DeviceRows, Step, padded

_NO_WINDOW = 2**30
# Left to itself, the compiler fuses a multiply and an add in one kernel and not in another.
OPTIONS = {"enable_fp_fusion": False}


class Matrix(NamedTuple):
    weights: torch.Tensor  # [outputs, inputs]. Gated, all the gates and then all the ups.
    bias: torch.Tensor | None
    gated: bool


@dataclass(frozen=True)
class Tensor:
    """It may have room for more rows than the step has."""

    data: torch.Tensor
    rows: DeviceRows

    @property
    def width(self) -> int:
        return self.data.shape[1]


class Launcher:
    """The GPU's `Ops`. Sums and residuals are float32, and a product's inputs are narrowed."""

    def __init__(self, device: Device, step: Step, cache: torch.Tensor) -> None:
        """The cache is [block][keys, values][layer][head][token][dim]."""
        self.room = {step.all: 0, step.scored: 0}  # The rows that the next launches allow for.
        self._device, self._step, self._cache = device, step, cache
        self._vectors: dict[int, tuple[Floats, torch.Tensor]] = {}
        heads, block_size, dim = cache.shape[3:]
        group = step.group
        self._paging = {"BLOCK_STRIDE": cache.stride(0), "BLOCK_SIZE": block_size}
        self._heads = {"HEADS": heads, "GROUP": group, "DIM": dim, "PADDED_DIM": padded(dim)}
        self._group = {"PADDED_GROUP": next_power_of_2(group)}
        self._parts = [
            device.empty(steps.PARTS, heads * group, width, dtype=torch.float32)
            for width in (2, dim)
        ]

    def embed(self, table: Matrix) -> Tensor:
        step, out = self._step, self._new(self._step.all, table.weights.shape[1], torch.float32)
        self._by_row(rows.embed, out, step.tokens, step.drawn, table.weights)
        return out

    def angles(self, frequencies: Floats) -> Tensor:
        every, half = self._step.all, len(frequencies)
        out = self._new(every, 2 * half, torch.float32)
        inputs = every.count, every.positions, self._vector(frequencies)
        launch(rows.angles, (len(out.data),), *inputs, out.data, half, padded(half))
        return out

    def linear(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, plus: Tensor | None = None
    ) -> Tensor:
        device, (weights, bias, gated) = self._device, matrix
        if norm:
            x, raw = self._new(x.rows, x.width), x
            self._by_row(rows.norm, x, raw.data, self._vector(norm.gain), norm.epsilon)
        out = self._new(x.rows, len(weights) // (1 + gated), None if gated else torch.float32)
        tile = linear.choose_tile(len(x.data), gated, device.dtype.itemsize, device.shared_bytes)
        launch(
            linear.linear,
            (cdiv(len(x.data), tile.rows), cdiv(out.width, tile.outputs)),
            *(x.rows.count, x.data, weights, bias, plus and plus.data, out.data),
            *(x.width, out.width, gated, tile.outputs, tile.rows, linear.DEPTH),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return out

    def store(
        self,
        qkv: Tensor,
        angles: Tensor,
        layer: int,
        query_norm: Norm | None,
        key_norm: Norm | None,
    ) -> Tensor:
        every, heads = qkv.rows, self._heads["HEADS"]
        queries = self._new(every, qkv.width - 2 * heads * self._heads["DIM"])
        gains = (norm and self._vector(norm.gain) for norm in (query_norm, key_norm))
        launch(
            store.store,
            (len(qkv.data), heads),
            *(every.count, every.positions, every.table_starts, self._step.tables),
            *(qkv.data, angles.data, *gains, query_norm.epsilon if query_norm else 0.0),
            *(queries.data, *self._cache[0, :, layer]),
            **self._paging | self._heads | self._group,
            num_warps=2,
        )
        return queries

    def attend(self, queries: Tensor, layer: int, window: int | None) -> Tensor:
        own, step, heads = queries.rows, self._step, self._heads["HEADS"]
        out, dim = self._new(own, queries.width), self._heads["DIM"]
        # Each program takes tasks in turn, so the grid need not know how many there are.
        tasks = cdiv(len(out.data), step.tile.queries // self._heads["GROUP"])
        programs = max(tasks, self._device.multiprocessors // heads)
        launch(
            attention.attend,
            (programs, heads),
            *(own.task_count, own.tasks, own.positions, own.table_starts, own.first_parts),
            *(step.tables, queries.data, *self._cache[0, :, layer]),
            *(min(window or _NO_WINDOW, _NO_WINDOW), math.log2(math.e) / math.sqrt(dim)),
            *(*self._parts, out.data),
            **self._paging | self._heads,
            SEGMENT=steps.SEGMENT,
            QUERIES=step.tile.queries,
            KEYS=step.tile.keys,
            num_warps=8,
            num_stages=step.tile.stages,
        )
        launch(
            attention.gather,
            (len(out.data), heads),
            *(own.count, own.positions, own.first_parts, *self._parts, out.data),
            **self._heads | self._group,
            SEGMENT=steps.SEGMENT,
        )
        return out

    def scored(self, x: Tensor) -> Tensor:
        out = self._new(self._step.scored, x.width, x.data.dtype)
        self._by_row(rows.select, out, self._step.scored_rows, x.data)
        return out

    def draw(self, logits: Tensor) -> None:
        """Into the step's `drawn`."""
        inputs = logits.rows.count, logits.data, self._step.rules, self._step.drawn
        chunk = min(8192, padded(logits.width))
        launch(draw.draw, (len(logits.data),), *inputs, logits.width, chunk, num_warps=16)

    def _new(self, own: DeviceRows, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return Tensor(self._device.empty(self.room[own], width, dtype=dtype), own)

    def _by_row(self, kernel: Any, out: Tensor, *inputs: object) -> None:
        sizes = out.width, padded(out.width)
        launch(kernel, (len(out.data),), out.rows.count, *inputs, out.data, *sizes, num_warps=8)

    def _vector(self, values: Floats) -> torch.Tensor:
        """Uploaded at its first use, which comes before any graph is captured."""
        if id(values) not in self._vectors:
            self._vectors[id(values)] = values, torch.tensor(values, device=self._device.place)
        return self._vectors[id(values)][1]


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
    kernel[grid](*arguments, **options, **OPTIONS)
