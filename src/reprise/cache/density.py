"""Evicting what promises the fewest hits for the time that it would stay."""

from collections import Counter, deque
from collections.abc import Sequence

from sortedcontainers import SortedList

from reprise.cache.survival import Cohort, Survival

# A block that was seen before has a kind by its earlier uses: 1, 2-3, 4-7, or 8 and more. A new
# one has a kind by how many new ones came with it: 1, 2-7, 8-31, 32-127, and so on.
_MAX_USES = 8
_SEEN_KINDS, _NEW_KINDS = 4, 8


class HitDensity:
    """Until it has learned anything, every density is zero and this is LRU."""

    def __init__(self, history: int) -> None:
        self._history = history
        self._survival = Survival(_SEEN_KINDS + _NEW_KINDS)
        self._records: dict[int, Cohort] = {}  # By name, for cached and evicted blocks alike.
        self._names: dict[int, int] = {}
        self._evicted: deque[tuple[int, Cohort]] = deque()
        self._offered: dict[int, SortedList[tuple[int, int]]] = {}  # (time, block), by kind.
        self._doomed: Cohort | None = None  # The cohort that the last victim was of.
        self._next: int | None = None

    def use(self, blocks: Sequence[int], names: Sequence[int]) -> None:
        survival = self._survival
        survival.tick()
        self._doomed = self._next = None
        before = list(map(self._records.get, names))
        sizes: Counter[int] = Counter()  # By earlier uses.
        for cohort, count in Counter(before).items():
            sizes[cohort.uses if cohort else 0] += count
            if cohort:
                survival.leave(cohort, count, reused=True)
        kinds = {uses: _kind(uses, size) for uses, size in sizes.items()}
        totals: Counter[int] = Counter()
        for uses, kind in kinds.items():
            totals[kind] += sizes[uses]
        after = {
            uses: survival.enter(kind, min(uses + 1, _MAX_USES), sizes[uses], 1 / totals[kind])
            for uses, kind in kinds.items()
        }
        self._records.update(zip(names, [after[c.uses if c else 0] for c in before], strict=True))
        self._names.update(zip(blocks, names, strict=True))

    def offer(self, block: int) -> None:
        cohort = self._records[self._names[block]]
        if cohort.kind not in self._offered:
            self._offered[cohort.kind] = SortedList()
        self._offered[cohort.kind].add((cohort.time, block))
        if cohort is self._doomed:
            self._next = block

    def withdraw(self, block: int) -> None:
        cohort = self._records[self._names[block]]
        self._offered[cohort.kind].remove((cohort.time, block))
        self._next = None

    def choose(self) -> int:
        """Density rises and falls with age, so the lowest is at one end of some kind."""
        if self._next is not None:
            return self._next
        ends = (leaves[end] for leaves in self._offered.values() if leaves for end in (0, -1))
        density, records, names = self._survival.density, self._records, self._names
        _, _, block = min((density(records[names[block]]), time, block) for time, block in ends)
        self._doomed = records[names[block]]
        return block

    def gone(self, block: int) -> None:
        if (name := self._names.pop(block, None)) is None:
            return
        self._evicted.append((name, self._records[name]))
        if len(self._evicted) > self._history:
            name, cohort = self._evicted.popleft()
            if self._records.get(name) is cohort:
                del self._records[name]
                self._survival.leave(cohort, 1, reused=False)


def _kind(uses: int, size: int) -> int:
    if uses:
        return uses.bit_length() - 1
    return _SEEN_KINDS + min(size.bit_length() // 2, _NEW_KINDS - 1)
