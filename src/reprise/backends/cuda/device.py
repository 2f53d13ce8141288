"""The GPU, or the processor that stands in for it under Triton's interpreter."""

from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from reprise.backends.cpu.machine import memory_bytes
from reprise.errors import InvalidValue


class Device:
    def __init__(self, float32: bool) -> None:
        self.is_real = not triton.knobs.runtime.interpret
        self.dtype = torch.float32 if float32 else torch.bfloat16
        self.place = torch.device("cuda" if self.is_real else "cpu")
        self.api: Any = torch.get_device_module(self.place)  # Its streams and events.
        if not self.is_real:
            if not float32:
                raise InvalidValue("Triton's interpreter has no bfloat16. Use float32.", "dtype")
            if triton.__version__.startswith("3.6."):
                raise InvalidValue("This Triton's interpreter fails on loops. Use 3.7 or later.")
            self.name, self.multiprocessors, self.shared_bytes = "interpreter", 1, 0
            return
        if not torch.version.cuda:
            raise InvalidValue(
                f"PyTorch {torch.__version__} was built without CUDA. Install a CUDA build of it, "
                "or use --device cpu.",
                "device",
            )
        if not torch.cuda.is_available():
            raise InvalidValue(
                "PyTorch finds no NVIDIA GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use "
                "--device cpu.",
                "device",
            )
        gpu = self.api.get_device_properties()
        if gpu.major < 8:
            raise InvalidValue(
                f"The {gpu.name} has no bfloat16. Use an Ampere or later GPU, or --device cpu.",
                "device",
            )
        self.name = f"sm{gpu.major}{gpu.minor}"
        self.multiprocessors = gpu.multi_processor_count
        self.shared_bytes = gpu.shared_memory_per_block_optin

    def memory_bytes(self) -> tuple[int, int, int]:
        """In all, free, and held by this process."""
        if not self.is_real:
            return *memory_bytes(), 0
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return total, free, torch.cuda.memory_reserved()

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.place)

    def pinned(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        """Host memory that copies need not wait for. PyTorch reuses it only once they are done."""
        return torch.empty(shape, dtype=dtype, pin_memory=self.is_real)

    def upload(self, values: NDArray[Any], to: torch.Tensor) -> None:
        """Fill the start of a flat tensor, without waiting for the GPU."""
        staged = self.pinned(values.size, dtype=to.dtype)
        np.copyto(staged.numpy().reshape(values.shape), values)
        to[: values.size].copy_(staged, non_blocking=True)
