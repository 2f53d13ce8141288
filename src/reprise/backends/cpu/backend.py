"""The CPU as a backend: which kernels, how many threads, and where the memory goes."""

import logging
import os
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from reprise.backends.base import (
    Activation,
    CacheShape,
    Floats,
    KvShape,
    Norm,
    Ops,
    Stack,
    Tensor,
)
from reprise.backends.cpu import _native
from reprise.backends.cpu.adapters import CpuAdapters
from reprise.backends.cpu.machine import cores_by_node, memory_bytes, usable_cores
from reprise.backends.cpu.outliers import even_out
from reprise.backends.cpu.packing import Matrix, Packer
from reprise.backends.cpu.recorder import Buffers, Recorder
from reprise.backends.cpu.runner import CpuRunner, CpuWorkspace
from reprise.backends.cpu.storage import Storage, measure
from reprise.backends.weights import Weight
from reprise.cache.layout import Layout
from reprise.config import EngineConfig
from reprise.errors import InvalidValue
from reprise.validation import require_choice, require_integer

# Raise this with any change that alters a bit of any result, so that stored blocks are not served.
KERNEL_VERSION = 1


class CpuBackend:
    device_name = "cpu"
    workspace_rows = CpuWorkspace.rows
    backlog_bytes = 128 << 20

    def __init__(self, config: EngineConfig, quantization: str | None = None) -> None:
        """`quantization` names the formats of a quantized checkpoint."""
        self.instruction_set = _instruction_set()
        threads = os.environ.get("REPRISE_CPU_THREADS") or str(usable_cores())
        require_integer("REPRISE_CPU_THREADS", int(threads) if threads.isdecimal() else threads, 1)
        self.threads = int(threads)
        precision = "float32" if config.is_float32 else "half"
        self.matrix_format = _native.MatrixFormat["int8" if config.quantizes_at_load else precision]
        self.kv_format = _native.KvFormat["int8" if config.has_8_bit_cache else precision]
        self.device = _shared_device(self.instruction_set, self.threads, os.getpid())
        self._packer = Packer(self.device, self.matrix_format)
        self.weights = self._packer.memory
        self._quantization = quantization
        self.step_tokens = config.step_tokens or 512
        self._config = config

    def __str__(self) -> str:
        return f"{self.threads} thread{'s' * (self.threads > 1)} of {self.arithmetic}"

    @property
    def arithmetic(self) -> str:
        bits = {"float32": "32bit", "half": "16bit", "int8": "8bit-evened"}[self.matrix_format.name]
        formats = bits, self._quantization, "kv8" * self._config.has_8_bit_cache
        return "-".join((f"cpu{KERNEL_VERSION}", self.instruction_set, *filter(None, formats)))

    def matrix(
        self,
        weights: Sequence[Weight],
        bias: Floats | None = None,
        gate: Activation | None = None,
        norm: Norm | None = None,
    ) -> Matrix:
        if norm and self._config.quantizes_at_load and not self._quantization:
            weights, evened = even_out(weights, norm)
            return self._packer.pack(weights, bias, gate)._replace(norm=evened)
        return self._packer.pack(weights, bias, gate)

    def matrices(
        self, members: Sequence[Stack], gate: Activation | None = None, norm: Norm | None = None
    ) -> list[Matrix]:
        return [self.matrix(*member, gate, norm) for member in members]

    def adapters(self, inputs: int, widths: Sequence[int]) -> CpuAdapters:
        config, dtype = self._config, np.float32 if self._config.is_float32 else np.float16
        return CpuAdapters(
            self.weights, inputs, widths, config.max_loras, config.max_lora_rank, dtype
        )

    def layout(self, shape: CacheShape) -> Layout:
        return measure(self.device, self.kv_format, shape, self._config.block_size)

    def prepare(self, forward: Callable[[Ops], Tensor], shape: CacheShape) -> None:
        """The tests have checked these kernels, and their tiles follow from the registers."""

    def cache_budget(self, utilization: float | None, share: float) -> int:
        total, available = memory_bytes()
        if utilization is None:
            return int(share * available / 4)
        # Other programs share this memory, as they do not share a GPU's.
        return max(0, min(int(utilization * total) - self.weights.used, available * 9 // 10))

    def host_memory(self, size: int) -> None:
        """The pool is in host memory already."""

    def compile(
        self,
        forward: Callable[[Ops], Tensor],
        shape: CacheShape,
        blocks: int,
        context: int,
    ) -> CpuRunner:
        try:
            storage = Storage(self.device, self.kv_format, shape, blocks, self._config.block_size)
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
        recorder.finish(Buffers(self.step_tokens))
        return CpuRunner(self.arithmetic, program, storage, output.buffer, recorder.features)

    def workspace(self, shape: KvShape, blocks: int, block_size: int) -> CpuWorkspace:
        kv_format = _native.KvFormat["float32" if self._config.is_float32 else "half"]
        storage = Storage(self.device, kv_format, CacheShape((shape,)), blocks, block_size)
        return CpuWorkspace(self.device, storage, CacheShape((shape,)))


@cache
def _shared_device(instruction_set: str, threads: int, process: int) -> _native.Device:
    """The models of a process take turns on one set of threads. A fork has none of its parent's."""
    if (nodes := len(cores_by_node())) > 1:
        advice = "These cores are on %d NUMA nodes. With --replicas %d, each reads its own memory."
        logging.getLogger(__name__).info(advice, nodes, nodes)
    return _native.Device(instruction_set, threads)


def _instruction_set() -> str:
    supported = _native.instruction_sets()
    asked = os.environ.get("REPRISE_CPU_ISA", "").lower() or supported[0]
    # Still accepted, though the integer kernels are as fast as bfloat16's and round less.
    chosen = "avx512_vnni" if asked == "avx512_bf16" else asked
    require_choice("REPRISE_CPU_ISA", chosen, supported)
    return chosen
