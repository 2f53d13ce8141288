"""The memory of a model's cache: a range of blocks for each group of layers, and one of states."""

from collections.abc import Sequence

import numpy as np

from reprise.backends.base import CacheShape, Export, KvShape
from reprise.backends.cpu import _native
from reprise.backends.cpu.memory import Slots
from reprise.backends.cpu.pages import Pages
from reprise.cache.layout import Layout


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
    """It has addresses for all that a budget of so many whole `blocks` could be spent on."""

    def __init__(
        self,
        device: _native.Device,
        kv_format: _native.KvFormat,
        shape: CacheShape,
        blocks: int,
        block_size: int,
    ) -> None:
        width = 4 if kv_format is _native.KvFormat.float32 else 2  # The bytes of one number.
        self.layout = layout = measure(device, kv_format, shape, block_size)
        ids, slots = layout.slots(blocks)
        self.caches: dict[KvShape, _native.Cache] = {}
        self._blocks: list[Slots] = []
        self._pages: list[Pages] = []
        for number, group in enumerate(shape.groups):
            sizes = _sizes(group, block_size)
            self._blocks.append(
                own := Slots(ids, device.block_bytes(kv_format, *sizes), layout.is_hybrid)
            )
            self._pages.append(Pages(own.rows, group, block_size, width))
            self.caches[group] = _native.Cache(device, kv_format, own.memory, number, *sizes)
        self._extras = self._blocks[-1]  # The windows, unless there are states.
        if shape.delta:
            self._extras = Slots(slots, layout.state, sparse=True)
            delta = _native.DeltaShape(*shape.delta)
            self.states = _native.States(self._extras.memory, shape.delta_layers, delta)

    def copy(self, source: int, target: int) -> None:
        for blocks in self._blocks:
            blocks.rows[_index(target)] = blocks.rows[_index(source)]

    def export(self, block: int) -> Export:
        parts = (part for pages in self._pages for part in pages.export(_index(block)))
        return _ready(b"".join(parts))

    def restore(self, block: int, kv: memoryview) -> None:
        for pages in self._pages:
            pages.restore(_index(block), kv[: pages.stored_bytes])
            kv = kv[pages.stored_bytes :]

    def export_state(self, slot: int) -> Export:
        return _ready(self._extras.rows[_index(slot)].tobytes())

    def restore_state(self, slot: int, state: memoryview) -> None:
        self._extras.rows[_index(slot)] = np.frombuffer(state, np.uint8)

    def discard(self, blocks: Sequence[int], extras: Sequence[int]) -> None:
        if self.layout.block:
            self._blocks[0].discard(blocks)
        self._extras.discard(extras)

    def clear(self) -> None:
        for slots in (*self._blocks, self._extras):
            slots.clear()


def _index(slot: int) -> int:
    """NumPy would count a negative one from the end."""
    if slot < 0:
        raise IndexError(f"there is no slot {slot}")
    return slot


def _sizes(group: KvShape, block_size: int) -> tuple[int, int, int, int]:
    return block_size, group.layers, group.heads, group.head_dim


def _ready(data: bytes) -> Export:
    return Export(len(data), lambda: data)
