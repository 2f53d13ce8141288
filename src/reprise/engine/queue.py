"""The order in which one tenant's waiting sequences are admitted."""

from collections.abc import Callable, Iterator
from itertools import islice
from operator import attrgetter

from sortedcontainers import SortedKeyList

from reprise.engine.sequence import Sequence

# Only this many of the most senior are compared, so a long queue costs no more than a short one.
WINDOW = 32
# How often a sequence lets a junior go first.
PATIENCE = 32


class WaitingQueue:
    """Longest match first, since a cached prefix is cheap now and may be gone later."""

    def __init__(self) -> None:
        self._sequences: SortedKeyList[Sequence, tuple[int, int]] = SortedKeyList(
            key=attrgetter("seniority")
        )

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences)

    def add(self, sequence: Sequence) -> None:
        self._sequences.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._sequences.remove(sequence)

    def candidates(self, match: Callable[[Sequence], int]) -> Iterator[Sequence]:
        """The sequences that may go next, best first. They may be taken along the way."""
        window = list(islice(self._sequences, WINDOW))
        for sequence in sorted(window, key=lambda s: (s.priority, -match(s))):
            while (senior := self._sequences[0]).passed_over >= PATIENCE:
                yield senior
                if not self._sequences or self._sequences[0] is senior:
                    return
            if sequence in self._sequences:
                yield sequence
            if not self._sequences:
                return

    def take(self, sequence: Sequence) -> None:
        """Remove a sequence that is admitted, and count it against all that it overtook."""
        for senior in islice(self._sequences, self._sequences.index(sequence)):
            senior.passed_over += 1
        self.remove(sequence)
