"""The cache's memory: one buffer, which each layer group views in slots of its own size."""

import mmap
import sys
from collections.abc import Sequence

import numpy as np

from reprise.backends.base import Bytes, CacheShape, Export, KvShape
from reprise.backends.cpu import _native
from reprise.backends.cpu.memory import reserve
from reprise.backends.cpu.pages import Pages
from reprise.cache.layout import Layout
from reprise.cache.slots import Slot


def measure(
    device: _native.Device, kv_format: _native.KvFormat, shape: CacheShape, block_size: int
) -> Layout:
    state = 0
    if shape.delta:
        state = _native.States.slot_bytes(shape.delta_layers, _native.DeltaShape(*shape.delta))
    return shape.layout(
        lambda group: device.block_bytes(kv_format, *_sizes(group, block_size)), state
    )


class Storage:
    def __init__(
        self,
        device: _native.Device,
        kv_format: _native.KvFormat,
        shape: CacheShape,
        blocks: int,
        block_size: int,
    ) -> None:
        self.layout = measure(device, kv_format, shape, block_size)
        self.buffer = reserve(blocks * self.layout.whole)
        # For each group, a row for each slot.
        self._views = [
            np.frombuffer(self.buffer, np.uint8, len(at) * at.step, at.start).reshape(-1, at.step)
            for at in self.layout.slots(blocks)
        ]
        self.caches: dict[KvShape, _native.Cache] = {}
        self._pages: dict[int, Pages] = {}  # Latents and states are stored as they lie in memory.
        width = {"float32": 4, "half": 2, "int8": 1}[kv_format.name]
        for number, group in enumerate(shape.groups):
            rows, sizes = self._views[number], _sizes(group, block_size)
            if not group.turned_dim:
                self._pages[number] = Pages(rows, group, block_size, width)
            self.caches[group] = _native.Cache(device, kv_format, rows.ravel(), number, *sizes)
        if shape.delta:
            delta = _native.DeltaShape(*shape.delta)
            self.states = _native.States(self._views[-1].ravel(), shape.delta_layers, delta)

    def copy(self, source: Slot | None, target: Slot) -> None:
        self._row(target)[:] = 0 if source is None else self._row(source)

    def export(self, slots: Sequence[Slot]) -> Export:
        parts: list[memoryview] = []
        for slot in slots:
            row, pages = self._row(slot), self._pages.get(slot.group)
            parts += pages.export(slot.number) if pages else [row.data]
        data = b"".join(parts)
        return Export(len(data), lambda: data)

    def restore(self, slots: Sequence[Slot], data: memoryview) -> None:
        for slot in slots:
            row = self._row(slot)
            if pages := self._pages.get(slot.group):
                data = pages.restore(slot.number, data)
            else:
                row[:] = np.frombuffer(data, np.uint8)

    def clear(self) -> None:
        # On macOS, the second would only lower the pages' priority.
        self.buffer.madvise(mmap.MADV_FREE if sys.platform == "darwin" else mmap.MADV_DONTNEED)

    def _row(self, slot: Slot) -> Bytes:
        if min(slot) < 0:  # NumPy would count it from the end.
            raise IndexError(f"there is no {slot}")
        row: Bytes = self._views[slot.group][slot.number]
        return row


def _sizes(group: KvShape, block_size: int) -> tuple[int, int, int, int, int]:
    return block_size, group.layers, group.heads, group.head_dim, group.turned_dim
