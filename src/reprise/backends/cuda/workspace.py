"""Running an encoder on the GPU."""

from collections.abc import Callable

import torch

from reprise.backends.base import Batch, CacheShape, Floats, KvShape
from reprise.backends.cuda.cache import Cache
from reprise.backends.cuda.device import Device
from reprise.backends.cuda.kernels import linear
from reprise.backends.cuda.ops import Launcher
from reprise.backends.cuda.step import Step, Tensor
from reprise.backends.cuda.tiles import AttentionTiles, Tuning


class _OneTile(Tuning):
    """No check has compared an encoder's tiles, so a row gets the same ones in any batch."""

    def of_product(self, name: str, rows: int, tiles: list[linear.Tile]) -> linear.Tile:
        return super().of_product(name, CudaWorkspace.rows, tiles)

    def of_attention(self, device: Device, group: KvShape, dtype: torch.dtype) -> AttentionTiles:
        wide, _ = super().of_attention(device, group, dtype)
        return AttentionTiles(wide, wide)


class CudaWorkspace:
    rows = 4096

    def __init__(self, device: Device, shape: KvShape, blocks: int, block_size: int) -> None:
        cache = Cache(device, CacheShape((shape,)), blocks, block_size, device.dtype)
        self._step = Step(device, cache, _OneTile(), self.rows, blocks)
        self._device, self._launcher = device, Launcher(self._step)
        self._loaded: Batch | None = None

    def put(self, values: Floats) -> torch.Tensor:
        return self._device.uploaded(values, torch.float32)

    def get(self, array: torch.Tensor) -> Floats:
        return array.cpu().numpy()

    def run(
        self, stage: Callable[..., Tensor], batch: Batch, *inputs: torch.Tensor
    ) -> torch.Tensor:
        step = self._step
        if batch is not self._loaded:
            step.load(batch)
        self._loaded, self._launcher.max_rows[step.all] = batch, len(batch.tokens)
        return stage(self._launcher, *(Tensor(own, step.all) for own in inputs)).data
