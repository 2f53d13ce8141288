"""Sliding-window layers. A block's keys for them are its extra, which has the block's own id."""

from bisect import bisect_left
from collections.abc import Mapping, MutableSequence, Sequence

from reprise.cache.chain import Chain
from reprise.cache.changes import WindowChange
from reprise.cache.eviction import Policy
from reprise.cache.hybrid import HybridPool
from reprise.cache.labels import key_of
from reprise.cache.layout import Layout
from reprise.cache.lease import Hit, Lease, Worth


class WindowPool(HybridPool):
    """A hit can end at any token, if no block of the window before it is *bare*."""

    def __init__(
        self, capacity: int, policy: Policy | None, layout: Layout, block_size: int
    ) -> None:
        super().__init__(capacity, policy, layout)
        self.bare: set[int] = set()
        self._size = block_size

    def first_seen(self, position: int) -> int:
        """The first block that any token of this position's block attends to.

        So a hit whose donor is bare falls back to that block's start, and no further.
        """
        return max(0, position - position % self._size - self.layout.window + 1) // self._size

    def match(self, chain: Chain, limit: int) -> Hit:
        hit = super().match(chain, limit)
        if not self.bare:
            return hit
        blocks, tokens = [*hit.blocks, hit.donor], hit.tokens
        for depth in reversed(range(len(blocks))):
            if depth < self.first_seen(tokens):
                break
            if blocks[depth] in self.bare:
                tokens = depth * self._size
        if tokens == hit.tokens:
            return hit
        return Hit(tokens, hit.blocks[: tokens // self._size], None, hit.reach)

    def claim(self, hit: Hit, blocks: int, tenant: str) -> list[int] | None:
        window = hit.blocks[self.first_seen(hit.tokens) :]
        if not self._fits(hit, blocks, sum(block not in self._holds for block in window)):
            return None
        for block in window:
            self.hold(block)
        return self._take(hit, blocks, tenant)

    def lease(
        self,
        chain: Chain,
        table: MutableSequence[int],
        hit: Hit,
        resume_points: Mapping[int, Worth],
    ) -> "WindowLease":
        return WindowLease(self, chain, table, hit, resume_points)

    def allocate(self, tenant: str) -> int:
        self._add(block := super().allocate(tenant))
        return block

    def _merge(self, own: int, twin: int, whole: bool) -> bool:
        if twin not in self.bare:
            self.hold(twin)
        elif whole:  # Computed again for the sake of its window, which now moves over.
            self._copies.append((own, twin))
            self._mark(twin, bare=False)
            self._add(twin)
        else:
            return False
        return super()._merge(own, twin, whole)

    def _unlist(self, block: int) -> None:
        if block in self.bare:
            self._note(WindowChange(key_of(self._index[block]), dropped=False))
        super()._unlist(block)

    def _discard(self, block: int) -> None:
        super()._discard(block)
        if block not in self.bare:
            super()._drop(block)
        self.bare.discard(block)

    def _drop(self, extra: int) -> None:
        super()._drop(extra)
        self._mark(extra, bare=True)

    def _mark(self, block: int, bare: bool) -> None:
        (self.bare.add if bare else self.bare.discard)(block)
        if block in self._index:
            self._note(WindowChange(key_of(self._index[block]), dropped=bare))

    def _is_pinned(self, extra: int) -> bool:
        return self._index.label(extra) in self._pins


class WindowLease(Lease):
    """Holds the extras of its table from the window's first block on."""

    def __init__(
        self,
        pool: WindowPool,
        chain: Chain,
        table: MutableSequence[int],
        hit: Hit,
        resume_points: Mapping[int, Worth],
    ) -> None:
        super().__init__(chain, table, hit, resume_points)
        self.resume_points.setdefault(hit.tokens, Worth.LIKELY)
        self._pool = pool
        self._first = pool.first_seen(hit.tokens)
        pool.demote(table[: self._first])

    def restored(self, stop: int) -> None:
        self._slide(self._pool.first_seen(stop), True)

    def computed(self, start: int, stop: int, writes_cache: bool) -> None:
        self._slide(self._pool.first_seen(stop), writes_cache)

    def end(self, computed: int, writes_cache: bool) -> None:
        for block in self.table[self._first :]:
            self._pool.unhold(block, Worth.LASTING)

    def _slide(self, first: int, writes_cache: bool) -> None:
        if first <= self._first:
            return
        points = sorted(self.resume_points) if writes_cache else []
        for depth in range(self._first, first):
            self._pool.unhold(self.table[depth], self._worth(depth, points))
        self._first = first

    def _worth(self, depth: int, points: Sequence[int]) -> Worth:
        """That of the best resume point whose window it is in."""
        worth = Worth.SPARE
        for point in points[bisect_left(points, depth * self.chain.block_size + 1) :]:
            if self._pool.first_seen(point) > depth:
                break
            worth = max(worth, self.resume_points[point])
        return worth
