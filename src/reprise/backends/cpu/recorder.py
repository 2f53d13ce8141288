"""Recording a decoder's operations once, so that each step is a single native call."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from reprise.backends.base import (
    Activation,
    CacheShape,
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
from reprise.backends.cpu import _native
from reprise.backends.cpu.adapters import CpuAdapters
from reprise.backends.cpu.memory import Arena
from reprise.backends.cpu.packing import Matrix
from reprise.backends.cpu.storage import Storage

_NO_WINDOW = 2**30


@dataclass(eq=False)
class Tensor:
    width: int
    logit_rows: bool = False  # Whether it has just the rows that need logits.
    buffer: Floats = field(init=False)  # Assigned once the whole recording is known.


@dataclass(frozen=True)
class _Call:
    inputs: tuple[Tensor, ...]
    output: Tensor
    emit: Callable[[Floats], None]


class Buffers:
    """Memory for tensors of so many rows. What is given back is the first to be taken again."""

    def __init__(self, rows: int) -> None:
        self._rows, self._arena = rows, Arena()
        self._spare: defaultdict[int, list[Floats]] = defaultdict(list)

    def take(self, width: int) -> Floats:
        if self._spare[width]:
            return self._spare[width].pop()
        memory = self._arena.allocate(4 * self._rows * width)
        return memory.view(np.float32).reshape(self._rows, width)

    def give_back(self, buffer: Floats) -> None:
        self._spare[buffer.shape[1]].append(buffer)


class Recorder:
    """The CPU's `Ops`."""

    def __init__(self, program: _native.Program, storage: Storage, shape: CacheShape) -> None:
        self._program = program
        self._storage = storage
        self._shape = shape
        self._calls: list[_Call] = []
        self.features: Floats | None = None  # For the runner to fill, once it is finished.

    def embed(self, table: Matrix) -> Tensor:
        (packed,) = table.parts
        return self._record(Tensor(packed.inputs), lambda out: self._program.embed(packed, out))

    def feed(self, x: Tensor | None, shape: FeatureShape, part: int) -> Tensor:
        def emit(out: Floats) -> None:
            if self.features is None:
                self.features = np.empty((len(out), shape.parts * shape.width), np.float32)
            self._program.feed(_buffer(x), self.features, part * shape.width, out)

        return self._record(Tensor(shape.width), emit, x)

    def angles(
        self, frequencies: Floats, magnitude: float = 1, axes: NDArray[np.int32] | None = None
    ) -> Tensor:
        def emit(out: Floats) -> None:
            self._program.angles(frequencies, out, magnitude, axes)

        return self._record(Tensor(2 * len(frequencies)), emit)

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        return self._map(self._program.layer_norm, x, norm.gain, norm.bias, norm.epsilon)

    def gelu(self, x: Tensor, exact: bool) -> Tensor:
        return self._map(self._program.gelu, x, exact)

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        return self._map(self._program.clamp, x, low, high)

    def linear(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, plus: Tensor | None = None
    ) -> Tensor:
        norm = matrix.norm or norm
        if matrix.gate and matrix.ups:
            gates, ups = (
                self.linear(x, Matrix(m), norm=norm) for m in (matrix.parts, [matrix.ups])
            )
            return self.combine(ups, gate=gates, activation=matrix.gate, plus=plus)

        def emit(out: Floats) -> None:
            self._program.linear(
                matrix.parts,
                x.buffer,
                *_parts(norm),
                _buffer(plus),
                out,
                x.logit_rows,
                _native.Activation[matrix.gate or "silu"],
            )

        return self._record(
            Tensor(sum(part.outputs for part in matrix.parts), x.logit_rows), emit, x, plus
        )

    def adapt(self, x: Tensor, adapters: CpuAdapters, norm: Norm | None, plus: Tensor) -> Tensor:
        def emit(out: Floats) -> None:
            slots = adapters.parts, adapters.is_float32
            self._program.adapt(*slots, x.buffer, *_parts(norm), plus.buffer, out, x.logit_rows)

        return self._record(Tensor(plus.width, x.logit_rows), emit, x, plus)

    def linear_by_head(self, x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
        parts = [part for matrix in matrices for part in matrix.parts]

        def emit(out: Floats) -> None:
            self._program.linear(parts, x.buffer, None, 0, None, out, x.logit_rows, by_head=True)

        return self._record(Tensor(sum(part.outputs for part in parts), x.logit_rows), emit, x)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        joined = Tensor(sum(part.width for part in parts), parts[0].logit_rows)

        def emit(out: Floats) -> None:
            self._program.join([part.buffer for part in parts], out, joined.logit_rows)

        return self._record(joined, emit, *parts)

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
    ) -> Tensor:
        def emit(out: Floats) -> None:
            gating = _buffer(gate), _native.Activation[activation]
            self._program.combine(
                x.buffer, *_parts(norm), *gating, _buffer(plus), scale, cap, out, x.logit_rows
            )

        return self._record(Tensor(x.width, x.logit_rows), emit, x, gate, plus)

    def store(self, qkv: Tensor, angles: Tensor, kv_layer: KvLayer, norms: HeadNorms) -> Tensor:
        def emit(out: Floats) -> None:
            (query, epsilon), (key, _), (value, _) = map(_parts, norms)
            place = self._storage.caches[kv_layer.group], kv_layer.layer
            self._program.store(*place, qkv.buffer, angles.buffer, query, key, epsilon, out, value)

        width = qkv.width - 2 * kv_layer.group.heads * kv_layer.group.head_dim
        return self._record(Tensor(width), emit, qkv, angles)

    def rotate(self, queries: Tensor, angles: Tensor, norm: Norm | None) -> Tensor:
        def emit(out: Floats) -> None:
            self._program.rotate(
                queries.buffer, angles.buffer, *_parts(norm), out, queries.logit_rows
            )

        return self._record(Tensor(queries.width, queries.logit_rows), emit, queries, angles)

    def store_latent(self, keys: Tensor, angles: Tensor, kv_layer: KvLayer, norm: Norm) -> None:
        def emit(_: Floats) -> None:
            place = self._storage.caches[kv_layer.group], kv_layer.layer
            self._program.store_latent(*place, keys.buffer, angles.buffer, *_parts(norm))

        self._record(Tensor(0), emit, keys, angles)

    def attend(
        self,
        queries: Tensor,
        kv_layer: KvLayer,
        scoring: Scoring,
        *,
        sinks: Floats | None = None,
        turned: Tensor | None = None,
    ) -> Tensor:
        def emit(out: Floats) -> None:
            self._program.attend(
                self._storage.caches[kv_layer.group],
                kv_layer.layer,
                kv_layer.group.window or _NO_WINDOW,
                queries.buffer,
                out,
                queries.logit_rows,
                sinks=sinks,
                turned_queries=_buffer(turned),
                **scoring._asdict(),
            )

        return self._record(Tensor(queries.width, queries.logit_rows), emit, queries, turned)

    def top_k(
        self, scores: Tensor, count: int, biases: Floats | None, groups: ExpertGroups
    ) -> Tensor:
        def emit(out: Floats) -> None:
            self._program.top_k(scores.buffer, out, scores.logit_rows, biases, *groups)

        return self._record(Tensor(count, scores.logit_rows), emit, scores)

    def weigh(
        self, scores: Tensor, columns: Tensor, by_sigmoid: bool, renormalize: bool, scales: Floats
    ) -> Tensor:
        def emit(out: Floats) -> None:
            rule = by_sigmoid, renormalize, scales
            self._program.weigh(scores.buffer, columns.buffer, *rule, out, scores.logit_rows)

        return self._record(Tensor(columns.width, scores.logit_rows), emit, scores, columns)

    def experts(
        self,
        x: Tensor,
        matrices: ExpertWeights,
        chosen: Tensor,
        weights: Tensor,
        norm: Norm | None,
        plus: Tensor | None,
    ) -> Tensor:
        norm = matrices.gate_ups[0].norm or norm

        def emit(out: Floats) -> None:
            gate_ups, downs = ([matrix.parts[0] for matrix in part] for part in matrices)
            inputs = x.buffer, *_parts(norm), chosen.buffer, weights.buffer, _buffer(plus)
            gate = _native.Activation[matrices.gate_ups[0].gate]
            ups = [matrix.ups for matrix in matrices.gate_ups]
            self._program.experts(gate_ups, downs, gate, *inputs, out, x.logit_rows, ups)

        return self._record(Tensor(x.width, x.logit_rows), emit, x, chosen, weights, plus)

    def recur(self, x: Tensor, layer: int, weights: Recurrence) -> Tensor:
        def emit(out: Floats) -> None:
            own = weights.filter, weights.rates, weights.step_bias
            norm = weights.norm.gain, weights.norm.epsilon
            self._program.recur(self._storage.states, layer, x.buffer, *own, *norm, out)

        assert self._shape.delta
        return self._record(Tensor(self._shape.delta.values), emit, x)

    def logit_rows(self, x: Tensor) -> Tensor:
        if x.logit_rows:
            return x
        selection = Tensor(x.width, logit_rows=True)
        return self._record(selection, lambda out: self._program.select(x.buffer, out), x)

    def finish(self, buffers: Buffers, results: Mapping[Tensor, Floats] = {}) -> None:
        """Give each tensor a buffer that no live tensor has, and hand the calls to the program.

        `results` has memory for the tensors that are to outlast the buffers' next use.
        """
        last_use = {tensor: call for call in self._calls for tensor in call.inputs}
        made = {call.output for call in self._calls}  # The others come with their own buffers.
        for call in self._calls:
            output = call.output
            output.buffer = results[output] if output in results else buffers.take(output.width)
            call.emit(output.buffer)
            for tensor in call.inputs:
                if last_use[tensor] is call and tensor in made:
                    buffers.give_back(tensor.buffer)
        self._calls.clear()

    def _map(self, call: Callable[..., None], x: Tensor, *options: object) -> Tensor:
        return self._record(Tensor(x.width), lambda out: call(x.buffer, *options, out), x)

    def _record(
        self, output: Tensor, emit: Callable[[Floats], None], *inputs: Tensor | None
    ) -> Tensor:
        self._calls.append(_Call(tuple(dict.fromkeys(filter(None, inputs))), output, emit))
        return output


def _parts(norm: Norm | None) -> tuple[Floats | None, float]:
    return (norm.gain, norm.epsilon) if norm else (None, 0)


def _buffer(tensor: Tensor | None) -> Floats | None:
    return tensor.buffer if tensor else None
