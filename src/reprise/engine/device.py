"""Which device runs a model. PyTorch is imported only where there is a GPU, or one is asked for."""

import ctypes
import logging
from typing import Literal, Protocol

from reprise.backends.base import Backend
from reprise.config import EngineConfig
from reprise.errors import InvalidValue

log = logging.getLogger(__name__)
Device = Literal["cpu", "cuda"]


class Spec(Protocol):
    """As much of a decoder's spec, or an encoder's, as a device depends on."""

    @property
    def family(self) -> str: ...

    @property
    def quantization(self) -> str | None: ...

    @property
    def quant_method(self) -> str | None: ...


def choose_device(spec: Spec, config: EngineConfig, remote_gpus: int | None = None) -> Device:
    """With auto, a GPU that can be used, or else the CPU. With cuda, a GPU or an error.

    The GPUs are this machine's, unless the model is to run on a cluster that has `remote_gpus`.
    """
    config = config.for_checkpoint(spec.quant_method)
    if config.device == "cpu":
        return "cpu"
    if config.device == "auto" and not (count_gpus() if remote_gpus is None else remote_gpus):
        return "cpu"
    if not (obstacle := gpu_obstacle(config, is_local=remote_gpus is None)):
        return "cuda"
    if config.device == "cuda":
        raise InvalidValue(f"{obstacle} To do without a GPU, use --device cpu.", "device")
    log.warning("The model runs on the CPU, though there is a GPU. %s", obstacle)
    return "cpu"


def open_backend(device: Device, spec: Spec, config: EngineConfig) -> Backend:
    config = config.for_checkpoint(spec.quant_method)
    if device == "cuda":
        from reprise.backends.cuda.backend import CudaBackend

        return CudaBackend(config, spec.family, spec.quantization)
    from reprise.backends.cpu.backend import CpuBackend

    return CpuBackend(config, spec.quantization)


def count_gpus() -> int:
    """Those that NVIDIA's driver shows to this process."""
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return 0
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def gpu_obstacle(config: EngineConfig, is_local: bool = True) -> str | None:
    """Why no GPU can be used, if none can."""
    try:
        from reprise.backends.cuda.device import find_obstacle
    except ModuleNotFoundError as error:
        return (
            f"A GPU needs PyTorch and Triton, and {error.name} is missing. In Reprise's folder, "
            "run `pip install '.[cuda]'`."
        )
    return find_obstacle(config.is_float32) if is_local else None
