"""Which device to run on. PyTorch is imported only where there is a GPU, or one is asked for."""

import ctypes
import logging
from dataclasses import replace

from reprise.backends.base import Backend
from reprise.config import EngineConfig
from reprise.errors import InvalidValue

log = logging.getLogger(__name__)


def open_backend(config: EngineConfig) -> Backend:
    if config.device == "auto" and not config.quantization and count_gpus():
        try:
            return open_backend(replace(config, device="cuda"))
        except InvalidValue as error:
            return fall_back(config, str(error))
    if config.device != "cuda":
        from reprise.backends.cpu.backend import CpuBackend

        return CpuBackend(config)
    try:
        from reprise.backends.cuda.backend import CudaBackend
    except ModuleNotFoundError as error:
        raise InvalidValue(
            f"A GPU needs PyTorch and Triton, and {error.name} is missing. In Reprise's folder, "
            "run `pip install '.[cuda]'`, or use --device cpu.",
            "device",
        ) from error
    return CudaBackend(config)


def fall_back(config: EngineConfig, reason: str) -> Backend:
    """The CPU in place of a GPU that will not do, unless the GPU was asked for."""
    if config.device != "auto":
        raise InvalidValue(f"{reason} Use --device cpu.", "device")
    log.warning("The model runs on the CPU, though there is a GPU. %s", reason)
    return open_backend(replace(config, device="cpu"))


def count_gpus() -> int:
    """Those that NVIDIA's driver shows to this process."""
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return 0
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value
