"""A group of layers that needs more than the prompt's blocks to resume."""

# ruff: noqa: B027  A group overrides only the hooks that concern it.

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from reprise.cache.chain import Chain
from reprise.cache.sequence import BaseSequence, Hit, RetentionPriority

if TYPE_CHECKING:
    from reprise.cache.pool import BlockPool


class LayerGroup(ABC):
    """It keeps *entries* (windows or states), which share the pool's budget with the blocks.

    An entry is held by running sequences, or else waits in the pool's queue of its priority.
    """

    sequence_bytes = 0  # What each running sequence needs for itself.

    def __init__(self, pool: "BlockPool", number: int, entry_bytes: int) -> None:
        self.number = number  # Among the groups of `Layout.slots`.
        self.entry_bytes = entry_bytes
        self.refs: Counter[int] = Counter()
        self._pool = pool

    @abstractmethod
    def last_resumable(self, chain: Chain, hit: Hit) -> int:
        """The last position, up to the hit's end, at which these layers can resume."""

    @abstractmethod
    def needs(self, chain: Chain, hit: Hit) -> Sequence[int]:
        """The entries that a sequence must hold to resume at the hit's end."""

    @abstractmethod
    def start(self, sequence: BaseSequence, held: Sequence[int]) -> None:
        """The sequence has got its blocks, and holds the entries that it `needs`."""

    @abstractmethod
    def advance(self, sequence: BaseSequence, restored: bool) -> None:
        """It has computed more, or `restored` it from a tier, and published the whole blocks."""

    @abstractmethod
    def finish(self, sequence: BaseSequence) -> None:
        """It is about to free its blocks."""

    @abstractmethod
    def uncached(self, block: int, label: bytes, replaced: bool) -> None:
        """A block has left the index. If it is `replaced`, a longer one has its tokens."""

    @abstractmethod
    def is_pinned(self, entry: int) -> bool: ...

    def plan(self, sequence: BaseSequence, start: int, stop: int) -> None:
        """The next step will compute these positions."""

    def pin(self, labels: Sequence[bytes], change: int) -> None:
        """A pin has been added to a chain's blocks or, with -1, taken away."""

    def allocated(self, block: int) -> None:
        """A sequence has got an empty block."""

    def freed(self, block: int) -> None:
        """A block is neither cached nor in use any more."""

    def merge(self, own: int, cached: int, full: bool) -> bool:
        """Let a sequence swap its own block for an equal one that is cached, if it can."""
        return True

    def hold(self, entry: int) -> None:
        self._dequeue(entry)
        self.refs[entry] += 1

    def drop(self, entry: int) -> None:
        self._dequeue(entry)
        self.refs.pop(entry, None)
        self._pool.free_bytes += self.entry_bytes
        self._pool.slots.remove(self.number, entry)

    def _add(self, entry: int) -> None:
        """Charge for a new entry, which its sequence holds."""
        self._pool.free_bytes -= self.entry_bytes
        self.refs[entry] = 1

    def _release(self, entry: int, priority: RetentionPriority) -> None:
        if others := self.refs.pop(entry) - 1:
            self.refs[entry] = others
        else:
            self._pool.queues[priority][self, entry] = self._pool.clock

    def _demote(self, entries: Iterable[int]) -> None:
        """A conversation has moved on from these."""
        _, medium, high, _ = self._pool.queues
        for entry in entries:
            if high.pop((self, entry), None) is not None:
                medium[self, entry] = self._pool.clock

    def _dequeue(self, entry: int) -> None:
        for queue in self._pool.queues:
            queue.pop((self, entry), None)
