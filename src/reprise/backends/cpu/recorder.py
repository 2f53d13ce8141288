"""Recording a decoder's operations once, so that each step is a single native call."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from reprise.backends.base import Floats, KvShape, Norm
from reprise.backends.cpu import _native
from reprise.backends.cpu.memory import Arena

_NO_WINDOW = 2**30


@dataclass(eq=False)
class Tensor:
    width: int
    scored: bool = False  # Whether it has just the rows that need logits.
    buffer: Floats = field(init=False)  # Assigned once the whole recording is known.


@dataclass(frozen=True)
class _Call:
    inputs: tuple[Tensor, ...]
    output: Tensor
    emit: Callable[[Floats], None]


class Recorder:
    """The CPU's `Ops`."""

    def __init__(self, program: _native.Program, cache: _native.Cache, shape: KvShape) -> None:
        self._program = program
        self._cache = cache
        self._shape = shape
        self._calls: list[_Call] = []

    def embed(self, table: _native.Matrix) -> Tensor:
        return self._record(Tensor(table.inputs), lambda out: self._program.embed(table, out))

    def angles(self, frequencies: Floats) -> Tensor:
        width = 2 * len(frequencies)
        return self._record(Tensor(width), lambda out: self._program.angles(frequencies, out))

    def linear(
        self,
        x: Tensor,
        matrix: _native.Matrix,
        *,
        norm: Norm | None = None,
        plus: Tensor | None = None,
    ) -> Tensor:
        def emit(out: Floats) -> None:
            gain, epsilon = (norm.gain, norm.epsilon) if norm else (None, 0)
            residual = plus.buffer if plus else None
            self._program.linear(matrix, x.buffer, gain, epsilon, residual, out, x.scored)

        return self._record(Tensor(matrix.outputs, x.scored), emit, x, plus)

    def store(
        self,
        qkv: Tensor,
        angles: Tensor,
        layer: int,
        query_norm: Norm | None,
        key_norm: Norm | None,
    ) -> Tensor:
        def emit(out: Floats) -> None:
            query_gain, key_gain = (norm.gain if norm else None for norm in (query_norm, key_norm))
            epsilon = query_norm.epsilon if query_norm else 0
            self._program.store(
                self._cache, layer, qkv.buffer, angles.buffer, query_gain, key_gain, epsilon, out
            )

        width = qkv.width - 2 * self._shape.heads * self._shape.head_dim
        return self._record(Tensor(width), emit, qkv, angles)

    def attend(self, queries: Tensor, layer: int, window: int | None) -> Tensor:
        def emit(out: Floats) -> None:
            reach = min(window or _NO_WINDOW, _NO_WINDOW)
            self._program.attend(self._cache, layer, reach, queries.buffer, out, queries.scored)

        return self._record(Tensor(queries.width, queries.scored), emit, queries)

    def scored(self, x: Tensor) -> Tensor:
        selection = Tensor(x.width, scored=True)
        return self._record(selection, lambda out: self._program.select(x.buffer, out), x)

    def finish(self, max_rows: int) -> None:
        """Give each tensor a buffer that no live tensor has, and hand the calls to the program."""
        last_use = {tensor: call for call in self._calls for tensor in call.inputs}
        spare: defaultdict[int, list[Floats]] = defaultdict(list)
        arena = Arena()
        for call in self._calls:
            width = call.output.width
            if not spare[width]:
                memory = arena.allocate(4 * max_rows * width)
                spare[width].append(memory.view(np.float32).reshape(max_rows, width))
            call.output.buffer = spare[width].pop()
            call.emit(call.output.buffer)
            for tensor in call.inputs:
                if last_use[tensor] is call:
                    spare[tensor.width].append(tensor.buffer)
        self._calls.clear()

    def _record(
        self, output: Tensor, emit: Callable[[Floats], None], *inputs: Tensor | None
    ) -> Tensor:
        self._calls.append(_Call(tuple(dict.fromkeys(filter(None, inputs))), output, emit))
        return output
