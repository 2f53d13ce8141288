"""The GPU, or the processor that stands in for it under Triton's interpreter."""

from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from reprise.backends.cpu.machine import memory_bytes
from reprise.backends.cuda.kernels import linear


def find_obstacle(float32: bool) -> str | None:
    """Why this machine cannot run the kernels, if it cannot."""
    if triton.knobs.runtime.interpret:
        if not float32:
            return "Triton's interpreter has no bfloat16. Use float32."
        if triton.__version__.startswith("3.6."):
            return "This Triton's interpreter fails on loops. Use 3.7 or later."
    elif not torch.version.cuda:
        return f"PyTorch {torch.__version__} was built without CUDA. Install a CUDA build of it."
    elif not torch.cuda.is_available():
        return "PyTorch finds no NVIDIA GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    elif (gpu := torch.cuda.get_device_properties()).major < 8:
        return f"The {gpu.name} has no bfloat16. Use an Ampere or later GPU."
    return None


class Device:
    def __init__(self, float32: bool) -> None:
        self.is_real = not triton.knobs.runtime.interpret
        self.dtype = torch.float32 if float32 else torch.bfloat16
        self.place = torch.device("cuda" if self.is_real else "cpu")
        self.api: Any = torch.get_device_module(self.place)  # Its streams and events.
        if not self.is_real:
            self.name, self.multiprocessors, self.shared_bytes = "interpreter", 1, 0
            return
        gpu = self.api.get_device_properties()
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

    def linear_tile(self, rows: int, gated: bool) -> linear.Tile:
        if self.is_real:
            return linear.choose_tile(rows, gated, self.dtype.itemsize, self.shared_bytes)
        # The interpreter takes bfloat16's tiles, so that its tests cross from one to another. The
        # widest is larger than its tensors may be.
        return linear.choose_tile(min(rows, 1024), gated, 2, self.shared_bytes)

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
