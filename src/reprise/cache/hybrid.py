"""A pool for models that need more than blocks to resume: a window of keys, or a saved state.

These *extras* share one budget of bytes with the blocks. Each kind has its own range of addresses,
and what the pool gives up is given back to the system, so bytes move freely between the kinds.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, MutableSequence

from reprise.cache.changes import Change
from reprise.cache.eviction import Policy
from reprise.cache.layout import Layout
from reprise.cache.lease import Hit, Worth
from reprise.cache.pool import BlockPool, Vacancies

# An extra that is only likely to be used lives this many times shorter than the blocks do.
_HASTE = 4


class HybridPool(BlockPool, ABC):
    """`capacity` and `available` count whole blocks.

    Each extra is held by running sequences, or else lies on the shelf of its worth.
    """

    is_hybrid = True

    def __init__(self, capacity: int, policy: Policy | None, layout: Layout) -> None:
        super().__init__(capacity, policy)
        self.layout = layout
        self._slots = layout.slots(capacity)[0]
        self._extra_bytes = layout.state or layout.whole - layout.least
        self._extras = 0
        self._holds: Counter[int] = Counter()
        self._shelves: list[dict[int, int]] = [{} for _ in Worth]  # Since when, the oldest first.
        self._clock = 0
        self._released: dict[int, int] = {}  # When, by block.
        self._vacant_blocks: set[int] = set()
        self._vacant_extras: set[int] = set()
        self._copies: list[tuple[int, int]] = []

    @property
    def available(self) -> int:
        return self._unheld // self.layout.whole

    @property
    def filled(self) -> int:
        return -(-self._filled_bytes // self.layout.whole)

    def allocate(self, tenant: str) -> int:
        self._make_room(self.layout.whole)
        block = super().allocate(tenant)
        self._vacant_blocks.discard(block)
        return block

    def release(self, table: MutableSequence[int]) -> None:
        self._released.update(dict.fromkeys(table, self._clock))
        super().release(table)
        self._clock += 1

    def take_copies(self) -> list[tuple[int, int]]:
        copies, self._copies = self._copies, []
        return copies

    def take_vacancies(self) -> Vacancies:
        taken = Vacancies(list(self._vacant_blocks), list(self._vacant_extras))
        self._vacant_blocks, self._vacant_extras = set(), set()
        return taken

    def hold(self, extra: int) -> None:
        self._unshelve(extra)
        self._holds[extra] += 1

    def unhold(self, extra: int, worth: Worth) -> None:
        if others := self._holds.pop(extra) - 1:
            self._holds[extra] = others
        else:
            self._shelves[worth][extra] = self._clock

    def demote(self, extras: Iterable[int]) -> None:
        """A conversation has moved on from these."""
        for extra in extras:
            if self._shelves[Worth.LASTING].pop(extra, None) is not None:
                self._shelves[Worth.LIKELY][extra] = self._clock

    @abstractmethod
    def _is_pinned(self, extra: int) -> bool: ...

    def _drop(self, extra: int) -> None:
        self._unshelve(extra)
        self._holds.pop(extra, None)
        self._extras -= 1
        self._vacant_extras.add(extra)

    def _add(self, extra: int) -> None:
        self._extras += 1
        self._vacant_extras.discard(extra)
        self._holds[extra] = 1

    def _discard(self, block: int) -> None:
        super()._discard(block)
        self._vacant_blocks.add(block)

    def _note(self, change: Change) -> None:
        if self.changes is not None:
            self.changes.append(change)

    @property
    def _filled_bytes(self) -> int:
        return super().filled * self.layout.least + self._extras * self._extra_bytes

    @property
    def _unheld(self) -> int:
        """Bytes that are free, or can be freed."""
        held = self.in_use * self.layout.least + len(self._holds) * self._extra_bytes
        return self.capacity * self.layout.whole - held

    def _fits(self, hit: Hit, blocks: int, extras: int) -> bool:
        """Whether there is room for a table, and for holding so many more extras."""
        idle = len(hit.blocks) - sum(map(self._users.__contains__, hit.blocks))
        needed = idle * self.layout.least + (blocks - len(hit.blocks)) * self.layout.whole
        return needed + extras * self._extra_bytes <= self._unheld

    def _make_room(self, nbytes: int) -> None:
        """First go spare extras, then blocks and likely extras by age, lasting ones, and pins."""
        spare, likely, lasting, pinned = self._shelves
        while self._filled_bytes + nbytes > self.capacity * self.layout.whole:
            victim = self._policy.choose() if self._leaves and not spare else None
            if spare or (likely and (victim is None or self._has_expired(likely, victim))):
                self._shed(spare or likely)
            elif victim is not None:
                self._evict(victim)
            elif lasting:
                self._shed(lasting)
            elif self._pinned_leaves:
                self._evict(next(iter(self._pinned_leaves)))
            else:
                self._drop(next(iter(pinned)))

    def _has_expired(self, shelf: dict[int, int], victim: int) -> bool:
        age = self._clock - next(iter(shelf.values()))
        return _HASTE * age >= self._clock - self._released[victim]

    def _shed(self, shelf: dict[int, int]) -> None:
        if self._is_pinned(extra := next(iter(shelf))):
            self._shelves[Worth.PINNED][extra] = shelf.pop(extra)
        else:
            self._drop(extra)

    def _unshelve(self, extra: int) -> None:
        for shelf in self._shelves:
            shelf.pop(extra, None)
