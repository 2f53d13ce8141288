"""Which cached block goes next. The pool offers a policy only leaves that nobody uses."""

from collections.abc import Sequence
from typing import Protocol

from sortedcontainers import SortedList

from reprise.cache.density import HitDensity
from reprise.cache.layout import Layout

# How many evicted blocks `HitDensity` remembers: so many for each block of the pool, if their
# records take no more than this share of the pool's memory.
HISTORY_PER_BLOCK = 32
_HISTORY_SHARE = 0.02
RECORD_BYTES = 500  # At most.


class Policy(Protocol):
    def use(self, blocks: Sequence[int], names: Sequence[int]) -> None:
        """A request has used this chain, none of which is on offer. Names stand for contents."""

    def offer(self, block: int) -> None: ...

    def withdraw(self, block: int) -> None: ...

    def choose(self) -> int:
        """One of the blocks on offer. There is at least one."""

    def gone(self, block: int) -> None:
        """The block, which is not on offer, has lost its contents."""


class LeastRecent:
    """Since only leaves are offered, a chain goes tail first."""

    def __init__(self) -> None:
        self._clock = 0
        self._ranks: dict[int, int] = {}  # The lowest goes first.
        self._offered: SortedList[tuple[int, int]] = SortedList()

    def use(self, blocks: Sequence[int], names: Sequence[int]) -> None:
        self._clock += 1
        self._ranks.update(dict.fromkeys(blocks, self._clock))

    def offer(self, block: int) -> None:
        self._offered.add((self._ranks[block], block))

    def withdraw(self, block: int) -> None:
        self._offered.remove((self._ranks[block], block))

    def choose(self) -> int:
        return self._offered[0][1]

    def gone(self, block: int) -> None:
        self._ranks.pop(block, None)


def named_policy(name: str, blocks: int, layout: Layout | None) -> Policy:
    history = HISTORY_PER_BLOCK * blocks
    if layout:
        history = min(history, int(_HISTORY_SHARE * layout.whole / RECORD_BYTES * blocks))
    return LeastRecent() if name == "lru" else HitDensity(history)
