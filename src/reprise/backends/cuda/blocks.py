"""Copying blocks within the GPU, and to and from the host on a stream of their own."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from reprise.backends.base import Bytes, Export
from reprise.backends.cuda.device import Device


class Blocks:
    def __init__(self, device: Device, blocks: torch.Tensor) -> None:
        self._device = device
        self._blocks = blocks.view(torch.uint8)
        self._transfers = device.api.Stream()
        self._exports: dict[int, Any] = {}  # Events, in the order in which they will happen.
        self.size = self._blocks.shape[1]

    def await_exports(self, blocks: Iterable[int]) -> None:
        """Have the GPU finish reading these blocks before it runs anything that writes them."""
        if self._exports and next(reversed(self._exports.values())).query():
            self._exports.clear()
        for block in blocks if self._exports else ():
            if event := self._exports.get(block):
                event.wait()

    def copy(self, source: int, target: int) -> None:
        self.await_exports([target])
        self._blocks[target].copy_(self._blocks[source])
        # Either block may be about to be restored.
        self._transfers.wait_stream(self._device.api.current_stream())

    def export(self, block: int, into: Bytes | None) -> Export:
        device = self._device
        host = device.pinned(self.size, dtype=torch.uint8) if into is None else torch.asarray(into)
        done = self._transfer(self._blocks[block], host)
        self._exports.pop(block, None)
        self._exports[block] = done

        def arrived() -> memoryview:
            done.synchronize()
            return host.numpy().data

        # PyTorch rounds pinned memory up to a power of two.
        return Export(1 << (self.size - 1).bit_length(), arrived)

    def restore(self, block: int, kv: memoryview) -> None:
        host = np.frombuffer(kv, np.uint8)
        source = torch.asarray(host if host.flags.writeable else host.copy())
        self._transfer(source, self._blocks[block]).synchronize()

    def _transfer(self, source: torch.Tensor, target: torch.Tensor) -> Any:
        done = self._device.api.Event()
        with self._device.api.stream(self._transfers):
            target.copy_(source, non_blocking=True)
            done.record()
        return done
