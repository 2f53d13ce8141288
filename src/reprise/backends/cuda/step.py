"""A step's description, at fixed addresses on the device, where CUDA graphs can find it."""

from collections.abc import Sequence

import numpy as np
import torch
from triton import next_power_of_2

from reprise.backends.base import Batch, KvShape
from reprise.backends.cuda.device import Device
from reprise.backends.cuda.kernels.attention import choose_tile
from reprise.backends.cuda.tasks import Indices, Rows, TaskSplit, TaskSplitter, last_rows, runs

SEGMENT = 512  # Keys. It is part of the arithmetic, as the size of attention's tile is.
PARTS = 4096
_NO_WINDOW = 2**30


class DeviceTaskSplit:
    """A `tasks.TaskSplit`, and its number of tasks."""

    def __init__(self, device: Device, limit: int, count: torch.Tensor) -> None:
        self.count = count
        self.first_parts = device.empty(limit, dtype=torch.int32)
        self.tasks = device.empty(3 * (limit + PARTS), dtype=torch.int32)


class DeviceRows:
    """`tasks.Rows`, their number, and how each group of layers divides them."""

    def __init__(self, device: Device, limit: int, groups: Sequence[KvShape]) -> None:
        self._device = device
        self._counts = device.empty(4 * (1 + len(groups)), dtype=torch.int32).zero_()
        self.count, *task_counts = self._counts.view(-1, 4)  # Aligned alike.
        self.positions = device.empty(limit, dtype=torch.int32)
        self.table_starts = device.empty(limit, dtype=torch.int32)
        self.splits = {
            group: DeviceTaskSplit(device, limit, count)
            for group, count in zip(groups, task_counts, strict=True)
        }

    def load(self, rows: Rows, splits: Sequence[TaskSplit]) -> None:
        upload, task_counts = self._device.upload, [len(own.tasks) for own in splits]
        upload(np.repeat([len(rows.positions), *task_counts], 4), self._counts)
        upload(rows.positions, self.positions)
        upload(rows.table_starts, self.table_starts)
        for source, target in zip(splits, self.splits.values(), strict=True):
            upload(source.first_parts, target.first_parts)
            upload(source.tasks, target.tasks)


class Step:
    def __init__(
        self,
        device: Device,
        limit: int,
        table_entries: int,
        block_size: int,
        groups: Sequence[KvShape],
    ) -> None:
        """At most `limit` rows."""
        self._device, width = device, device.dtype.itemsize
        self.tiles = {
            shape: choose_tile(shape.group, padded(shape.head_dim), width, device.shared_bytes)
            for shape in groups
        }
        self._splitters = [
            TaskSplitter(block_size, SEGMENT, window_of(shape), tile.queries // shape.group, PARTS)
            for shape, tile in self.tiles.items()
        ]
        self.all, self.with_logits = (
            DeviceRows(device, limit, groups),
            DeviceRows(device, limit, groups),
        )
        self.tokens, self.logit_row_numbers, self.drawn, self.tables = (
            device.empty(size, dtype=torch.int32) for size in (limit, limit, limit, table_entries)
        )
        self.rules = device.empty(5 * limit, dtype=torch.float32)

    def load(self, batch: Batch) -> None:
        upload = self._device.upload
        lists = batch.starts, batch.counts, batch.num_logits, batch.table_sizes, batch.tables[0]
        starts, counts, num_logits, sizes, tables = map(np.asarray, lists)

        def divided(last: Indices) -> tuple[Rows, list[TaskSplit]]:
            rows = last_rows(starts + counts, last, np.cumsum(sizes) - sizes)
            return rows, [splitter.split(rows, tables) for splitter in self._splitters]

        self.all.load(*(every := divided(counts)))
        self.with_logits.load(
            *(every if np.array_equal(counts, num_logits) else divided(num_logits))
        )
        upload(np.asarray(batch.tokens), self.tokens)
        upload(tables, self.tables)
        upload(runs(np.cumsum(counts) - num_logits, num_logits), self.logit_row_numbers)
        upload(np.array([draw[:5] for draw in batch.draws], np.float32), self.rules)


def window_of(shape: KvShape) -> int:
    """The most keys that a row attends to."""
    return shape.window or _NO_WINDOW


def padded(width: int) -> int:
    """To a size that Triton's blocks can have."""
    return max(16, int(next_power_of_2(width)))
