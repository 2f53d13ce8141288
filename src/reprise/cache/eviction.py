"""Which cached block goes next. The pool offers a policy only leaves that nobody uses."""

from collections.abc import Sequence
from typing import Protocol

from sortedcontainers import SortedList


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
