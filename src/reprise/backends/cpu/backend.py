"""The CPU as a backend: which kernels, how many threads, and where the memory goes."""

import mmap
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reprise.backends.base import Batch, Bytes, Export, Floats, KvShape, Ops, Outcome, Tensor
from reprise.backends.cpu import _native
from reprise.backends.cpu.machine import memory_bytes, usable_cores
from reprise.backends.cpu.memory import Arena, reserve
from reprise.backends.cpu.pages import Pages
from reprise.backends.cpu.recorder import Recorder
from reprise.config import EngineConfig
from reprise.errors import InvalidValue
from reprise.validation import require_choice, require_integer

# Raise this with any change that alters a bit of any result, so that stored blocks are not served.
KERNEL_VERSION = 1


class CpuBackend:
    device_name = "cpu"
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
        return f"{self.threads} threads of {self.arithmetic}"

    @property
    def arithmetic(self) -> str:
        bits = {"float32": 32, "half": 16, "int8": 8}[self.precision.name]
        return f"cpu{KERNEL_VERSION}-{self.instruction_set}-{bits}bit"

    def matrix(
        self, weights: Sequence[NDArray[Any]], bias: Floats | None = None, *, gated: bool = False
    ) -> _native.Matrix:
        return _native.Matrix(self.device, weights, bias, gated, self.weights.allocate)

    def block_bytes(self, shape: KvShape) -> int:
        return self.device.block_bytes(
            self._config.block_size, shape.layers, shape.heads, shape.head_dim
        )

    def cache_budget(self, utilization: float | None, share: float) -> int:
        total, available = memory_bytes()
        if utilization is None:
            return int(share * available / 4)
        # Other programs share this memory, as they do not share a GPU's.
        return max(0, min(int(utilization * total) - self.weights.used, available * 9 // 10))

    def host_memory(self, size: int) -> None:
        """The pool is in host memory already."""

    def compile(
        self, forward: Callable[[Ops], Tensor], shape: KvShape, blocks: int, context: int
    ) -> "CpuRunner":
        size = blocks * self.block_bytes(shape)
        try:
            region = reserve(size)
        except (OSError, OverflowError) as error:
            raise InvalidValue(
                f"This machine cannot reserve {size / 2**30:,.1f} GiB for the KV cache. "
                "Ask for less with --kv-cache-memory-bytes.",
                "kv_cache_memory_bytes",
            ) from error
        memory = np.frombuffer(region, np.uint8)
        cache = _native.Cache(
            self.device, memory, self._config.block_size, shape.layers, shape.heads, shape.head_dim
        )
        program = _native.Program(self.device)
        recorder = Recorder(program, cache, shape)
        output = forward(recorder)
        recorder.finish(self.step_tokens)
        rows = memory.reshape(blocks, -1)
        pages = Pages(rows, shape, self._config.block_size, 4 if self._config.is_float32 else 2)
        return CpuRunner(self.arithmetic, program, region, rows, pages, output.buffer)


class CpuRunner:
    draws = False

    def __init__(
        self,
        arithmetic: str,
        program: _native.Program,
        region: mmap.mmap,
        blocks: NDArray[np.uint8],
        pages: Pages,
        output: Floats,
    ) -> None:
        self.arithmetic = arithmetic
        self.program = program
        self.block_bytes = blocks.shape[1]
        self._region = region
        self._blocks = blocks
        self._pages = pages
        self._output = output
        self.step_tokens = len(output)

    def copy(self, source: int, target: int) -> None:
        self._blocks[target] = self._blocks[source]

    def export(self, block: int, into: Bytes | None = None) -> Export:
        kv = self._pages.export(block)
        return Export(len(kv), lambda: kv)

    def restore(self, block: int, kv: memoryview) -> None:
        self._pages.restore(block, kv)

    def launch(self, batch: Batch) -> Callable[[], Outcome]:
        return partial(Outcome, self.run(batch))

    def run(self, batch: Batch) -> Floats:
        lists = batch.tokens, batch.starts, batch.counts, batch.scored, batch.table_sizes
        self.program.run(*(np.asarray(ids, np.int32) for ids in (*lists, batch.tables)))
        return self._output[: sum(batch.scored)]

    def release_memory(self) -> None:
        self._region.madvise(mmap.MADV_DONTNEED)
