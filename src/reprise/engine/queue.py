"""The order in which one tenant's waiting sequences are admitted."""

from collections.abc import Callable, Iterator
from itertools import islice
from operator import attrgetter
from typing import TypeAlias

from sortedcontainers import SortedKeyList

from reprise.engine.sequence import Sequence

# Only the first so many are compared, so that a long queue costs no more than a short one.
LOOKAHEAD = 32
MAX_OVERTAKES = 32  # After so many, a sequence is admitted next.

WaitingQueue: TypeAlias = "SortedKeyList[Sequence, tuple[int, int]]"


def new_queue() -> WaitingQueue:
    return SortedKeyList(key=attrgetter("rank"))


def candidates(queue: WaitingQueue, match: Callable[[Sequence], int]) -> Iterator[Sequence]:
    """The sequences that may go next, best first. They may be taken along the way.

    The longest match goes first, since a cached prefix is cheap now and may be gone later.
    """
    if len(queue) == 1:  # The usual case, in which no match need be looked up.
        yield queue[0]
        return
    for sequence in sorted(islice(queue, LOOKAHEAD), key=lambda s: (s.priority, -match(s))):
        while (head := queue[0]).times_overtaken >= MAX_OVERTAKES:
            yield head
            if not queue or queue[0] is head:
                return
        if sequence in queue:
            yield sequence
        if not queue:
            return


def take(queue: WaitingQueue, sequence: Sequence) -> None:
    """Remove a sequence that is admitted, and count that against all that it overtook."""
    for earlier in islice(queue, queue.index(sequence)):
        earlier.times_overtaken += 1
    queue.remove(sequence)
