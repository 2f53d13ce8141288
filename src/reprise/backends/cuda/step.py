"""A step's description, at fixed addresses on the device, where CUDA graphs can find it."""

import numpy as np
import torch
from triton import next_power_of_2

from reprise.backends.base import Batch, KvShape
from reprise.backends.cuda.device import Device
from reprise.backends.cuda.kernels.attention import choose_tile
from reprise.backends.cuda.tasks import Divider, Rows, runs

SEGMENT = 512  # Keys. It is part of the arithmetic, as the size of attention's tile is.
PARTS = 4096


class DeviceRows:
    """`tasks.Rows`, and their numbers."""

    def __init__(self, device: Device, limit: int) -> None:
        self._device = device
        self._counts = device.empty(8, dtype=torch.int32).zero_()
        self.count, self.task_count = self._counts[:4], self._counts[4:]  # Aligned alike.
        self.positions, self.table_starts, self.first_parts, self.tasks = self._arrays = [
            device.empty(size, dtype=torch.int32)
            for size in (limit, limit, limit, 3 * (limit + PARTS))
        ]

    def load(self, rows: Rows) -> None:
        self._device.upload(np.repeat([len(rows.positions), len(rows.tasks)], 4), self._counts)
        for values, array in zip(rows, self._arrays, strict=True):
            self._device.upload(values, array)


class Step:
    def __init__(
        self, device: Device, limit: int, table_entries: int, block_size: int, shape: KvShape
    ) -> None:
        """At most `limit` rows."""
        self._device, self.group = device, shape.group
        width, dim = device.dtype.itemsize, padded(shape.head_dim)
        self.tile = choose_tile(shape.group, dim, width, device.shared_bytes)
        self._divider = Divider(block_size, SEGMENT, self.tile.queries // shape.group, PARTS)
        self.all, self.scored = DeviceRows(device, limit), DeviceRows(device, limit)
        self.tokens, self.scored_rows, self.drawn, self.tables = (
            device.empty(size, dtype=torch.int32) for size in (limit, limit, limit, table_entries)
        )
        self.rules = device.empty(5 * limit, dtype=torch.float32)

    def load(self, batch: Batch) -> None:
        upload, divide = self._device.upload, self._divider.divide
        lists = batch.starts, batch.counts, batch.scored, batch.table_sizes, batch.tables
        starts, counts, scored, sizes, tables = map(np.asarray, lists)
        stops, table_starts = starts + counts, np.cumsum(sizes) - sizes
        self.all.load(rows := divide(stops, counts, table_starts, tables))
        same = np.array_equal(counts, scored)
        self.scored.load(rows if same else divide(stops, scored, table_starts, tables))
        upload(np.asarray(batch.tokens), self.tokens)
        upload(tables, self.tables)
        upload(runs(np.cumsum(counts) - scored, scored), self.scored_rows)
        upload(np.array([draw[:5] for draw in batch.draws], np.float32), self.rules)


def padded(width: int) -> int:
    """To a size that Triton's blocks can have."""
    return max(16, int(next_power_of_2(width)))
