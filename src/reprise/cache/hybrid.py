"""A pool for models that need more than blocks to resume: a window of keys, or a saved state.

These *extras* share one budget of bytes with the blocks. Each kind has its own range of addresses,
and what the pool gives up is given back to the system, so bytes move freely between the kinds.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, MutableSequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from reprise.cache.chain import Chain
from reprise.cache.eviction import Policy
from reprise.cache.pool import BlockPool, Hit

# A block's key with this after it names the extra at that block's end. No label has that length.
EXTRA = b"extra"
# An extra that is only likely to be used lives this many times shorter than the blocks do.
_HASTE = 4
# Prompts that seem to part at a token may have run on together by chance.
_FORK_MARGIN = 16


class Worth(IntEnum):
    SPARE = 0  # Goes before anything else.
    LIKELY = 1
    LASTING = 2  # Goes with its block, unless nothing else can.
    PINNED = 3


@dataclass(frozen=True, slots=True)
class Layout:
    """What a model keeps, in bytes."""

    block: int  # For the layers that attend to everything.
    window_block: int = 0  # For those that slide.
    window: int = 0  # In tokens.
    state: int = 0  # For the recurrent ones, whatever the length.

    @property
    def whole(self) -> int:
        return self.block + self.window_block

    @property
    def is_hybrid(self) -> bool:
        return bool(self.window_block or self.state)

    @property
    def least(self) -> int:
        """What a block counts for without its window. It is never free, so ids are bounded."""
        return max(self.block, self.whole // 16)

    def slots(self, blocks: int) -> tuple[int, int]:
        """How many blocks and states there may be, in a budget of so many whole blocks."""
        budget = blocks * self.whole
        return budget // self.least, budget // self.state if self.state else 0

    def longest(self, blocks: int) -> int:
        """The blocks of a sequence that has the budget to itself, and resumes from a state."""
        return (blocks * self.whole - 2 * self.state) // self.whole


class Vacancies(NamedTuple):
    blocks: list[int]
    extras: list[int]


class Route(NamedTuple):
    """A span's way: from the state in a slot or from none, leaving it in others by position."""

    source: int | None
    legs: tuple[tuple[int, int], ...]


class Lease(ABC):
    """A running sequence's hold on extras."""

    def __init__(
        self, chain: Chain, table: MutableSequence[int], hit: Hit, stops: Mapping[int, Worth]
    ) -> None:
        self.chain, self.table = chain, table
        self.stops = dict(stops)  # Where others are likely to resume.
        if hit.reach >= hit.tokens + _FORK_MARGIN:
            self.fork(hit.reach)

    def fork(self, position: int) -> None:
        """Another prompt parts from this one here."""
        self.stops[position] = Worth.LASTING
        self.stops.setdefault(position - _FORK_MARGIN, Worth.LIKELY)

    def route(self, start: int, stop: int, keeps: bool) -> Route | None:
        """Plan a span. `keeps` says whether what it computes is for others too."""
        return None

    @abstractmethod
    def restored(self, stop: int) -> None:
        """The tiers have brought the sequence so far, and its blocks are published."""

    @abstractmethod
    def computed(self, start: int, stop: int, keeps: bool) -> None:
        """The span is done, and its whole blocks are published."""

    @abstractmethod
    def end(self, computed: int, keeps: bool) -> None:
        """Just before the table is released."""


class HybridPool(BlockPool, ABC):
    """`capacity` and `available` count whole blocks.

    Each extra is held by running sequences, or else lies on the shelf of its worth.
    """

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
        """Whole blocks' worth of all that is cached or in use, extras included."""
        blocks = (len(self._tenants) - len(self._free)) * self.layout.least
        return -(-(blocks + self._extras * self._extra_bytes) // self.layout.whole)

    @abstractmethod
    def lease(
        self, chain: Chain, table: MutableSequence[int], hit: Hit, stops: Mapping[int, Worth]
    ) -> Lease:
        """To follow each `claim` at once."""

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
        """(from, to) blocks, to copy before anything else is read or written."""
        copies, self._copies = self._copies, []
        return copies

    def take_vacancies(self) -> Vacancies:
        """The memory to give back, after all copies."""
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

    def _note(self, key: bytes, flagged: bool) -> None:
        if self.changes is not None:
            self.changes.append((key + EXTRA, flagged))

    @property
    def _unheld(self) -> int:
        """Bytes that are free, or can be freed."""
        held = self.in_use * self.layout.least + len(self._holds) * self._extra_bytes
        return self.capacity * self.layout.whole - held

    def _fits(self, hit: Hit, size: int, extras: int) -> bool:
        """Whether there is room for a table, and for holding so many more extras."""
        idle = len(hit.blocks) - sum(map(self._users.__contains__, hit.blocks))
        needed = idle * self.layout.least + (size - len(hit.blocks)) * self.layout.whole
        return needed + extras * self._extra_bytes <= self._unheld

    def _make_room(self, size: int) -> None:
        layout = self.layout
        room = self.capacity * layout.whole - size
        spare, likely, lasting, pinned = self._shelves
        while (len(self._tenants) - len(self._free)) * layout.least > (
            room - self._extras * self._extra_bytes
        ):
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
