"""A step's description, at fixed addresses on the device, where CUDA graphs can find it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from reprise.backends.base import Batch, FeatureShape, KvShape, RowDetails
from reprise.backends.cuda.cache import Cache
from reprise.backends.cuda.device import Device
from reprise.backends.cuda.kernels.delta import Plans
from reprise.backends.cuda.tasks import Indices, Rows, TaskSplit, TaskSplitter, last_rows, runs
from reprise.backends.cuda.tiles import AttentionTiles, Tuning

SEGMENT = 512  # Keys. It is part of the arithmetic.
PARTS = 4096
_NO_WINDOW = 2**30
_ALIGNED = 4  # Integers. Triton compiles a kernel again for a pointer that is aligned otherwise.


class DeviceTaskSplit:
    """A `tasks.TaskSplit`, with the start and stop of its wide tasks and of its narrow ones."""

    def __init__(self, device: Device, limit: int, ranges: torch.Tensor) -> None:
        self.wide, self.narrow = ranges
        self.first_parts = device.empty(limit, dtype=torch.int32)
        self.tasks = device.empty(3 * (limit + PARTS), dtype=torch.int32)


class DeviceRows:
    """`tasks.Rows`, their number, and how each group of layers divides them."""

    def __init__(self, device: Device, limit: int, groups: Sequence[KvShape]) -> None:
        self._device = device
        self._counts = device.empty(1 + 2 * len(groups), _ALIGNED, dtype=torch.int32).zero_()
        self.count = self._counts[0]
        self.positions = device.empty(limit, dtype=torch.int32)
        self.table_starts = device.empty(limit, dtype=torch.int32)
        self.ahead = device.empty(limit, dtype=torch.int32).zero_()  # To each one's horizon.
        self.adapters = device.empty(limit, dtype=torch.int32).zero_()  # Each one's slot.
        self._looks_ahead = False
        self.splits = {
            group: DeviceTaskSplit(device, limit, ranges)
            for group, ranges in zip(groups, self._counts[1:].split(2), strict=True)
        }

    def load(self, rows: Rows, splits: Sequence[TaskSplit]) -> None:
        upload, counts = self._device.upload, np.zeros(self._counts.shape, np.int32)
        counts[0, 0] = len(rows.positions)
        counts[1::2, 1] = counts[2::2, 0] = [own.wide_tasks for own in splits]
        counts[2::2, 1] = [len(own.tasks) for own in splits]
        upload(counts, self._counts.view(-1))
        upload(rows.positions, self.positions)
        upload(rows.table_starts, self.table_starts)
        if rows.horizons is not rows.positions:
            upload(rows.horizons - rows.positions, self.ahead)
        elif self._looks_ahead:
            self.ahead.zero_()
        self._looks_ahead = rows.horizons is not rows.positions
        for source, target in zip(splits, self.splits.values(), strict=True):
            upload(source.first_parts, target.first_parts)
            upload(source.tasks, target.tasks)


@dataclass(frozen=True)
class Tensor:
    """It may have room for more rows than the step has."""

    data: torch.Tensor
    rows: DeviceRows

    @property
    def width(self) -> int:
        return self.data.shape[1]


class Step:
    def __init__(
        self, device: Device, cache: Cache, tuning: Tuning, limit: int, table_entries: int
    ) -> None:
        """At most `limit` rows."""
        self.device, self.cache, self.tuning, self.limit = device, cache, tuning, limit
        groups = cache.shape.groups

        def integers(size: int) -> torch.Tensor:
            return device.empty(size, dtype=torch.int32)

        self.all, self.with_logits = (DeviceRows(device, limit, groups) for _ in range(2))
        self.tokens, self.logit_row_numbers, self.drawn = (integers(limit) for _ in range(3))
        self.tables = {group: integers(table_entries) for group in groups}
        # A sequence may save a state before each of its rows, and two after the last.
        self.plans = Plans(integers(1).zero_(), integers(4 * limit), integers(6 * limit))
        # For each row: whether it is fed, and how far its place is from its position on each axis.
        self.is_fed, self.shifts = integers(limit).zero_(), integers(3 * limit).zero_()
        self._has_details = False
        self._features: torch.Tensor | None = None

    def load(self, batch: Batch) -> None:
        upload = self.device.upload
        lists = batch.starts, batch.counts, batch.num_logits, batch.table_sizes
        starts, counts, num_logits, sizes = map(np.asarray, lists)
        tables = dict(zip(self.tables, map(np.asarray, batch.tables), strict=True))

        def divided(last: Indices) -> tuple[Rows, list[TaskSplit]]:
            rows = last_rows(starts + counts, last, np.cumsum(sizes) - sizes)
            if batch.details:
                rows = rows._replace(
                    horizons=batch.details.horizons[runs(np.cumsum(counts) - last, last)]
                )
            return rows, [self._splitter(group).split(rows, tables[group]) for group in tables]

        self.all.load(*(every := divided(counts)))
        self.with_logits.load(
            *(every if np.array_equal(counts, num_logits) else divided(num_logits))
        )
        upload(np.asarray(batch.tokens), self.tokens)
        upload(runs(np.cumsum(counts) - num_logits, num_logits), self.logit_row_numbers)
        for group, table in tables.items():
            upload(table, self.tables[group])
        if batch.adapters:
            upload(np.repeat(batch.adapters, counts), self.all.adapters)
            upload(np.repeat(batch.adapters, num_logits), self.with_logits.adapters)
        if batch.state_plans:
            self._load_plans(batch)
        self._load_details(batch.details, every[0].positions)

    def features(self, shape: FeatureShape) -> torch.Tensor:
        """A row for each of the step's. It is made at its first use, before any graph."""
        if self._features is None:
            self._features = self.device.empty(self.limit, math.prod(shape), dtype=torch.float32)
        return self._features

    def attention_tiles(self, group: KvShape) -> AttentionTiles:
        return self.tuning.of_attention(self.device, group, self.cache.dtype)

    def _load_details(self, details: RowDetails | None, positions: Indices) -> None:
        device = self.device
        if details:
            device.upload(details.is_fed, self.is_fed)
            device.upload(details.places - positions[:, None], self.shifts)
        elif self._has_details:
            self.is_fed.zero_()
            self.shifts.zero_()
        self._has_details = details is not None
        if details and details.features:
            assert self._features is not None
            rows = device.uploaded(np.flatnonzero(details.is_fed), torch.int64)
            self._features[rows] = device.uploaded(np.vstack(details.features), torch.float32)

    def _load_plans(self, batch: Batch) -> None:
        sequences, row = [], 0
        saves: list[tuple[int, int]] = []
        for plan, start, count in zip(batch.state_plans, batch.starts, batch.counts, strict=True):
            source = -1 if plan.source is None else plan.source
            sequences.append((row, source, len(saves), len(saves) + len(plan.saves) - 1))
            saves += [(row + position - start, slot) for position, slot in plan.saves]
            row += count
        for values, target in zip(([len(sequences)], sequences, saves), self.plans, strict=True):
            self.device.upload(np.array(values), target)

    def _splitter(self, group: KvShape) -> TaskSplitter:
        wide, narrow = self.attention_tiles(group)
        rows = wide.rows(group.group), narrow.rows(group.group)
        return TaskSplitter(self.cache.block_size, SEGMENT, window_of(group), *rows, PARTS)


def window_of(shape: KvShape) -> int:
    """The most keys that a row attends to."""
    return shape.window or _NO_WINDOW
