"""Evicting the block with the fewest expected hits for each unit of time that it would stay."""

from bisect import bisect_left, insort
from collections import Counter, deque
from collections.abc import Sequence

from reprise.cache.survival import Cohort, Survival

# Blocks are sorted into kinds. One that was seen before goes by its earlier uses: 1, 2-3, 4-7, or
# 8 and more. A new one goes by how many new ones came with it: 1, 2-7, 8-31, 32-127, and so on.
_MAX_USES = 8
_SEEN_KINDS, _NEW_KINDS = 4, 8


class HitDensity:
    """Until it has learned anything, every density is zero and this is LRU."""

    def __init__(self, history: int) -> None:
        self._history = history
        self._survival = Survival(_SEEN_KINDS + _NEW_KINDS)
        self._records: dict[int, Cohort] = {}  # By hash, for cached and evicted blocks alike.
        self._hashes: dict[int, int] = {}
        self._evicted: deque[tuple[int, Cohort]] = deque()
        self._candidates: dict[int, list[tuple[int, int]]] = {}  # Sorted (time, block), by kind.
        self._victims_cohort: Cohort | None = None  # That of the last victim.
        self._next: int | None = None  # Its parent, if that is of the same cohort.

    def use(self, blocks: Sequence[int], hashes: Sequence[int]) -> None:
        survival = self._survival
        survival.tick()
        self._victims_cohort = self._next = None
        before = list(map(self._records.get, hashes))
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
        self._records.update(zip(hashes, [after[c.uses if c else 0] for c in before], strict=True))
        self._hashes.update(zip(blocks, hashes, strict=True))

    def add(self, block: int) -> None:
        cohort = self._records[self._hashes[block]]
        insort(self._candidates.setdefault(cohort.kind, []), (cohort.time, block))
        if cohort is self._victims_cohort:
            self._next = block

    def remove(self, block: int) -> None:
        cohort = self._records[self._hashes[block]]
        leaves = self._candidates[cohort.kind]
        del leaves[bisect_left(leaves, (cohort.time, block))]
        self._next = None

    def victim(self) -> int:
        """Density rises and falls with age, so the lowest is at one end of some kind."""
        if self._next is not None:
            return self._next
        ends = (leaves[end] for leaves in self._candidates.values() if leaves for end in (0, -1))
        density, records, hashes = self._survival.density, self._records, self._hashes
        _, _, block = min((density(records[hashes[block]]), time, block) for time, block in ends)
        self._victims_cohort = records[hashes[block]]
        return block

    def forget(self, block: int) -> None:
        if (hash_ := self._hashes.pop(block, None)) is None:
            return
        self._evicted.append((hash_, self._records[hash_]))
        if len(self._evicted) > self._history:
            hash_, cohort = self._evicted.popleft()
            if self._records.get(hash_) is cohort:
                del self._records[hash_]
                self._survival.leave(cohort, 1, reused=False)


def _kind(uses: int, size: int) -> int:
    if uses:
        return uses.bit_length() - 1
    return _SEEN_KINDS + min(size.bit_length() // 2, _NEW_KINDS - 1)
