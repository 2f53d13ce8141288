"""Sliding-window layers. An entry is one block's keys and values, and has that block's id."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import TYPE_CHECKING

from reprise.cache.chain import Chain
from reprise.cache.changes import WindowChange
from reprise.cache.group import LayerGroup
from reprise.cache.labels import key_of
from reprise.cache.resume import WindowRule
from reprise.cache.sequence import BaseSequence, Hit, RetentionPriority

if TYPE_CHECKING:
    from reprise.cache.pool import BlockPool


class WindowGroup(LayerGroup):
    """A running sequence holds the entries of its table from its window's first block on."""

    def __init__(self, pool: "BlockPool", block_size: int) -> None:
        layout = pool.layout
        super().__init__(pool, 1 if layout.block else 0, layout.whole - layout.least)
        self._rule = WindowRule(layout.window, block_size)
        self._dropped: set[int] = set()  # Blocks that have lost their entry.
        self._first_held: dict[BaseSequence, int] = {}

    def last_resumable(self, chain: Chain, hit: Hit) -> int:
        blocks = *hit.blocks, hit.partial_block
        return self._rule.last_resumable(hit.tokens, lambda n: blocks[n] not in self._dropped)

    def needs(self, chain: Chain, hit: Hit) -> Sequence[int]:
        return hit.blocks[self._rule.needs(hit.tokens).start :]

    def start(self, sequence: BaseSequence, held: Sequence[int]) -> None:
        sequence.kept_points.setdefault(sequence.computed, RetentionPriority.MEDIUM)
        first = self._first_held[sequence] = self._rule.needs(sequence.computed).start
        self._demote(sequence.table[:first])

    def advance(self, sequence: BaseSequence, restored: bool) -> None:
        """Release the entries that have slid out of the window."""
        passed = range(self._first_held[sequence], self._rule.needs(sequence.computed).start)
        points = sorted(sequence.kept_points) if passed and sequence.writes_cache else []
        for depth in passed:
            # It is kept for the best resume point that needs it.
            priority = RetentionPriority.LOW
            for point in points[bisect_left(points, depth * self._rule.block_size + 1) :]:
                if self._rule.needs(point).start > depth:
                    break
                priority = max(priority, sequence.kept_points[point])
            self._release(sequence.table[depth], priority)
        self._first_held[sequence] += len(passed)

    def finish(self, sequence: BaseSequence) -> None:
        for block in sequence.table[self._first_held.pop(sequence) :]:
            self._release(block, RetentionPriority.HIGH)

    def allocated(self, block: int) -> None:
        self._add(block)

    def freed(self, block: int) -> None:
        if block not in self._dropped:
            super().drop(block)
        self._dropped.discard(block)

    def uncached(self, block: int, label: bytes, replaced: bool) -> None:
        if block in self._dropped:
            self._pool.record(WindowChange(key_of(label), dropped=False))

    def merge(self, own: int, cached: int, full: bool) -> bool:
        if cached not in self._dropped:
            self.hold(cached)
        elif full:  # It was computed again for the sake of its window, which the cached one gets.
            self._pool.slots.hand_over(self.number, own, cached)
            self._set_dropped(cached, False)
            self._add(cached)
        return cached not in self._dropped

    def is_pinned(self, entry: int) -> bool:
        return self._pool.index.label(entry) in self._pool.pins

    def drop(self, entry: int) -> None:
        super().drop(entry)
        self._set_dropped(entry, True)

    def _set_dropped(self, block: int, dropped: bool) -> None:
        (self._dropped.add if dropped else self._dropped.discard)(block)
        if label := self._pool.index.label(block):
            self._pool.record(WindowChange(key_of(label), dropped))
