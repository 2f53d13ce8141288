"""Which cached block is evicted next. Only leaves that nobody uses are candidates."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import Protocol

from reprise.cache.density import HitDensity
from reprise.cache.layout import Layout

# How many evicted blocks `HitDensity` remembers: so many for each block of the pool, if their
# records take no more than this share of the pool's memory.
HISTORY_PER_BLOCK = 32
_HISTORY_SHARE = 0.02
RECORD_BYTES = 500  # At most.


class Policy(Protocol):
    def use(self, blocks: Sequence[int], hashes: Sequence[int]) -> None:
        """A request has used this chain, none of which is a candidate. Hashes identify contents."""

    def add(self, block: int) -> None:
        """The block has become a candidate for eviction."""

    def remove(self, block: int) -> None: ...

    def victim(self) -> int:
        """The candidate to evict next. There is at least one."""

    def forget(self, block: int) -> None:
        """The block, which is not a candidate, has lost its contents."""


class LeastRecent:
    """Since only leaves are candidates, a chain is evicted from its tail."""

    def __init__(self) -> None:
        self._clock = 0
        self._ranks: dict[int, int] = {}  # The lowest goes first.
        # Sorted (rank, block). There is one for each chain, so few that a plain list is fastest.
        self._candidates: list[tuple[int, int]] = []

    def use(self, blocks: Sequence[int], hashes: Sequence[int]) -> None:
        self._clock += 1
        self._ranks.update(dict.fromkeys(blocks, self._clock))

    def add(self, block: int) -> None:
        insort(self._candidates, (self._ranks[block], block))

    def remove(self, block: int) -> None:
        del self._candidates[bisect_left(self._candidates, (self._ranks[block], block))]

    def victim(self) -> int:
        return self._candidates[0][1]

    def forget(self, block: int) -> None:
        self._ranks.pop(block, None)


def named_policy(name: str, blocks: int, layout: Layout | None) -> Policy:
    history = HISTORY_PER_BLOCK * blocks
    if layout:
        history = min(history, int(_HISTORY_SHARE * layout.whole / RECORD_BYTES * blocks))
    return LeastRecent() if name == "lru" else HitDensity(history)
