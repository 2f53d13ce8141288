"""The CPU as a backend: which kernels, how many threads, and where the memory goes."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reprise.backends.base import (
    Activation,
    Batch,
    Bytes,
    CacheShape,
    Export,
    Extras,
    Floats,
    Ops,
    Outcome,
    Tensor,
)
from reprise.backends.cpu import _native
from reprise.backends.cpu.machine import memory_bytes, usable_cores
from reprise.backends.cpu.memory import Arena
from reprise.backends.cpu.recorder import Matrix, Recorder
from reprise.backends.cpu.storage import Storage, measure
from reprise.cache.layout import Layout
from reprise.cache.lease import Route
from reprise.config import EngineConfig
from reprise.errors import InvalidValue
from reprise.validation import require_choice, require_integer

# Raise this with any change that alters a bit of any result, so that stored blocks are not served.
KERNEL_VERSION = 1


class CpuBackend:
    device_name = "cpu"
    mixes_and_recurs = True
    backlog_bytes = 128 << 20

    def __init__(self, config: EngineConfig) -> None:
        supported = _native.instruction_sets()
        self.instruction_set = os.environ.get("REPRISE_CPU_ISA", "").lower() or supported[0]
        require_choice("REPRISE_CPU_ISA", self.instruction_set, supported)
        threads = os.environ.get("REPRISE_CPU_THREADS") or str(usable_cores())
        require_integer("REPRISE_CPU_THREADS", int(threads) if threads.isdecimal() else threads, 1)
        self.threads = int(threads)
        self.precision = _native.Precision[
            config.quantization or ("float32" if config.is_float32 else "half")
        ]
        self.device = _native.Device(self.instruction_set, self.precision, self.threads)
        self.weights = Arena()
        self.step_tokens = config.step_tokens or 512
        self._config = config

    def __str__(self) -> str:
        return f"{self.threads} thread{'s' * (self.threads > 1)} of {self.arithmetic}"

    @property
    def arithmetic(self) -> str:
        bits = {"float32": 32, "half": 16, "int8": 8}[self.precision.name]
        return f"cpu{KERNEL_VERSION}-{self.instruction_set}-{bits}bit"

    def matrix(
        self,
        weights: Sequence[NDArray[Any]],
        bias: Floats | None = None,
        *,
        gate: Activation | None = None,
    ) -> Matrix:
        packed = _native.Matrix(self.device, weights, bias, bool(gate), self.weights.allocate)
        return Matrix(packed, _native.Activation[gate or "silu"])

    def layout(self, shape: CacheShape) -> Layout:
        return measure(self.device, shape, self._config.block_size)

    def cache_budget(self, utilization: float | None, share: float) -> int:
        total, available = memory_bytes()
        if utilization is None:
            return int(share * available / 4)
        # Other programs share this memory, as they do not share a GPU's.
        return max(0, min(int(utilization * total) - self.weights.used, available * 9 // 10))

    def host_memory(self, size: int) -> None:
        """The pool is in host memory already."""

    def compile(
        self, forward: Callable[[Ops], Tensor], shape: CacheShape, blocks: int, context: int
    ) -> "CpuRunner":
        width = 4 if self._config.is_float32 else 2
        try:
            storage = Storage(self.device, shape, blocks, self._config.block_size, width)
        except (OSError, OverflowError) as error:
            gib = blocks * self.layout(shape).whole / 2**30
            raise InvalidValue(
                f"This machine cannot reserve {gib:,.1f} GiB for the KV cache. "
                "Ask for less with --kv-cache-memory-bytes.",
                "kv_cache_memory_bytes",
            ) from error
        program = _native.Program(self.device)
        recorder = Recorder(program, storage, shape)
        output = forward(recorder)
        recorder.finish(self.step_tokens)
        return CpuRunner(self.arithmetic, program, storage, output.buffer)


class CpuRunner:
    draws = False

    def __init__(
        self, arithmetic: str, program: _native.Program, storage: Storage, output: Floats
    ) -> None:
        self.arithmetic = arithmetic
        self.program = program
        self.layout = storage.layout
        self.extras: Extras | None = storage if storage.layout.is_hybrid else None
        self.step_tokens = len(output)
        self._storage = storage
        self._output = output

    def copy(self, source: int, target: int) -> None:
        self._storage.copy(source, target)

    def export(self, block: int, into: Bytes | None = None) -> Export:
        return self._storage.export(block)

    def restore(self, block: int, kv: memoryview) -> None:
        self._storage.restore(block, kv)

    def launch(self, batch: Batch) -> Callable[[], Outcome]:
        return partial(Outcome, self.run(batch))

    def run(self, batch: Batch) -> Floats:
        lists = batch.tokens, batch.starts, batch.counts, batch.scored, batch.table_sizes
        routes = [number for route in batch.routes for number in _spelled(route)]
        self.program.run(*(np.asarray(ids, np.int32) for ids in (*lists, batch.tables, routes)))
        return self._output[: sum(batch.scored)]

    def release_memory(self) -> None:
        self._storage.clear()


def _spelled(route: Route) -> Iterator[int]:
    """As csrc/program.h reads it."""
    yield -1 if route.source is None else route.source
    yield len(route.legs)
    for leg in route.legs:
        yield from leg
