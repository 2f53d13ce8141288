"""The GPU as a backend: the weights, and where the memory goes."""

import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import triton

from reprise.backends.base import Activation, Bytes, CacheShape, Floats, KvShape, Norm, Ops, Stack
from reprise.backends.cpu.machine import memory_bytes
from reprise.backends.cpu.memory import reserve
from reprise.backends.cuda.adapters import CudaAdapters
from reprise.backends.cuda.cache import Cache, measure
from reprise.backends.cuda.check import prove
from reprise.backends.cuda.check.records import Record
from reprise.backends.cuda.check.report import Report
from reprise.backends.cuda.check.rig import Rig
from reprise.backends.cuda.device import Device
from reprise.backends.cuda.packing import Matrix, Packer
from reprise.backends.cuda.runner import CudaRunner
from reprise.backends.cuda.step import Step, Tensor
from reprise.backends.cuda.tiles import Tuning
from reprise.backends.cuda.workspace import CudaWorkspace
from reprise.backends.weights import Weight
from reprise.cache.layout import Layout
from reprise.config import EngineConfig
from reprise.errors import InvalidValue, ModelError

log = logging.getLogger(__name__)
# Raise this with any change that alters a bit of any result, so that stored blocks are not served.
KERNEL_VERSION = 2
_UTILIZATION = 0.92  # As in vLLM.
_CONTEXT_BYTES = 768 << 20  # CUDA's own, and the kernels' code.
_NO_ROOM = (
    "The model does not fit the GPU's free memory. Use a smaller or quantized one, or the CPU."
)


class CudaBackend:
    device_name = "cuda"
    workspace_rows = CudaWorkspace.rows
    backlog_bytes = 2 << 30

    def __init__(self, config: EngineConfig, family: str, quantization: str | None) -> None:
        """`quantization` names the formats of a quantized checkpoint."""
        self.device = Device(config.is_float32)
        self.step_tokens = config.step_tokens or 2048
        self._config, self._family, self._quantization = config, family, quantization
        self._packer = Packer(self.device, config.quantizes_at_load)
        self._kv_dtype = torch.int8 if config.has_8_bit_cache else self.device.dtype
        self._names: set[str] = set()  # Of the matrices.
        self._tuning = Tuning()
        self._working_bytes = 0

    def __str__(self) -> str:
        return f"{self.device.name}, as {self.arithmetic}"

    @property
    def arithmetic(self) -> str:
        """Another release of Triton may add up a row in another order, as may other shapes."""
        kernels = f"cuda{KERNEL_VERSION}-{self.device.generation}-triton{triton.__version__}"
        bits, rounded = 8 * self.device.dtype.itemsize, "int8" * self._config.quantizes_at_load
        formats = f"{bits}bit", rounded, self._quantization, "kv8" * self._config.has_8_bit_cache
        adapted = f"lora{self._config.max_lora_rank}" * self._config.enable_lora
        return "-".join(filter(None, (kernels, *formats, adapted)))

    def matrix(
        self,
        weights: Sequence[Weight],
        bias: Floats | None = None,
        gate: Activation | None = None,
        norm: Norm | None = None,
    ) -> Matrix:
        return self.matrices([Stack(weights, bias)], gate)

    def matrices(
        self, members: Sequence[Stack], gate: Activation | None = None, norm: Norm | None = None
    ) -> Matrix:
        with _needing_room(_NO_ROOM):
            matrix = self._packer.pack(members, gate)
        self._names.add(matrix.name)
        return matrix

    def adapters(self, inputs: int, widths: Sequence[int]) -> CudaAdapters:
        limits = self._config.max_loras, self._config.max_lora_rank
        with _needing_room("The GPU has no room for the adapters. Lower --max-loras.", "max_loras"):
            adapters = CudaAdapters(self.device, inputs, widths, *limits)
        self._names |= {adapters.downs.name, adapters.ups.name}
        return adapters

    def layout(self, shape: CacheShape) -> Layout:
        return measure(shape, self._config.block_size, self._kv_dtype)

    def prepare(self, forward: Callable[[Ops], Tensor], shape: CacheShape) -> None:
        if tuning := Record(self._subject(shape)).read():
            self._tuning = tuning
        elif self.device.checks_at_start:
            self.check(forward, shape)
        with _needing_room(_NO_ROOM):
            self._working_bytes = self.device.peak_bytes(
                lambda: CudaRunner("", forward, self._small_step(shape, 1, 1)).warm_up()
            )

    def check(self, forward: Callable[[Ops], Tensor], shape: CacheShape) -> Report:
        """Check and tune the kernels, even if that was done before. Raises if one is wrong."""
        subject, self._tuning = self._subject(shape), Tuning()
        record, report = Record(subject), Report([*subject, ""])
        with _needing_room(_NO_ROOM):
            prove(Rig(lambda *sizes: self._small_step(shape, *sizes)), forward, report)
        record.write(self._tuning, report)
        if report.failures:
            raise ModelError(
                f"Reprise's kernels fail their check on the {self.device.name} "
                f"({report.failures[0]}). Please send us {record.report} in a bug report: it holds "
                "no prompts or weights. Until then, use --device cpu."
            )
        if report.rejected:
            log.warning(
                "%d of the kernels' variants are not used. See %s.", report.rejected, record.report
            )
        return report

    def cache_budget(self, utilization: float | None, share: float) -> int:
        """A GPU is not shared: each replica of a fleet has its own."""
        total, free, held = self.device.memory_bytes()
        allowed = int((utilization or _UTILIZATION) * total) - held - _CONTEXT_BYTES
        return max(0, min(allowed, free - _CONTEXT_BYTES) - self._working_bytes)

    def host_memory(self, size: int) -> Bytes:
        """Pinned in place, since PyTorch's allocator would round it up to a power of two."""
        if size > memory_bytes()[1]:
            raise InvalidValue(
                f"This machine has less than {size / 2**30:,.1f} GiB of memory available. "
                "Lower --kv-offloading-size.",
                "kv_offloading_size",
            )
        memory = np.frombuffer(region := reserve(size), np.uint8)
        if self.device.is_real:
            address = memory.ctypes.data
            if code := int(self.device.api.cudart().cudaHostRegister(address, size, 0)):
                raise InvalidValue(
                    f"CUDA cannot pin {size / 2**30:,.1f} GiB of host memory (error {code}). "
                    "Lower --kv-offloading-size.",
                    "kv_offloading_size",
                )
            weakref.finalize(memory, _unpin, address, region).atexit = False
        return memory

    def compile(
        self, forward: Callable[[Ops], Tensor], shape: CacheShape, blocks: int, context: int
    ) -> CudaRunner:
        gib = blocks * self.layout(shape).whole / 2**30
        with _needing_room(
            f"The GPU has no room for a KV cache of {gib:,.1f} GiB. Ask for less with "
            "--gpu-memory-utilization or --kv-cache-memory-bytes.",
            "kv_cache_memory_bytes",
        ):
            step = self._step(shape, blocks, context, self._config.max_num_seqs)
            return CudaRunner(self.arithmetic, forward, step)

    def workspace(self, shape: KvShape, blocks: int, block_size: int) -> CudaWorkspace:
        return CudaWorkspace(self.device, shape, blocks, block_size)

    def _step(self, shape: CacheShape, blocks: int, context: int, sequences: int) -> Step:
        size = self._config.block_size
        cache = Cache(self.device, shape, blocks, size, self._kv_dtype)
        # A draft may reach a few blocks past the context.
        entries = min(sequences, self.step_tokens) * (context // size + 8)
        return Step(self.device, cache, self._tuning, self.step_tokens, entries)

    def _small_step(self, shape: CacheShape, context: int, sequences: int) -> Step:
        """Its cache holds two such contexts."""
        blocks = 2 * (context // self._config.block_size + 2) + self.layout(shape).pin_overhead
        return self._step(shape, blocks, context, sequences)

    def _subject(self, shape: CacheShape) -> list[str]:
        """All that a check holds for."""
        sizes = f"blocks of {self._config.block_size}, steps of {self.step_tokens}"
        software = f"PyTorch {torch.__version__}, {sizes}"
        return [str(self), software, f"{self._family}: {shape}", *sorted(self._names)]


@contextmanager
def _needing_room(advice: str, field: str | None = None) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InvalidValue(advice, field) from error


def _unpin(address: int, region: object) -> None:
    """`region` stays mapped until this is done."""
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(address)
