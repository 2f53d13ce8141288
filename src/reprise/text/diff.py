"""Where two texts, or two runs of tokens, differ."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

# After a difference, two texts are back in step once they agree for this many characters.
RESYNC_CHARS = 32


class Gap(NamedTuple):
    """One difference: its range in each text, and how many characters agree after it."""

    mine: range
    theirs: range
    run: int


def common_prefix_len(a: Sequence[object], b: Sequence[object]) -> int:
    """Both must be of one type. A binary search over slices keeps the comparisons in C."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def common_suffix_len(a: str, b: str) -> int:
    return common_prefix_len(a[::-1], b[::-1])


def gaps(a: str, b: str) -> Iterator[Gap]:
    """The differences, in order. A short agreement in the midst of a long one may be missed."""
    i = j = common_prefix_len(a, b)
    tail = common_suffix_len(a[i:], b[j:])
    a, b = a[: len(a) - tail], b[: len(b) - tail]
    while i < len(a) or j < len(b):
        x, y = _resync(a, b, i, j)
        run = common_prefix_len(a[x:], b[y:])
        yield Gap(range(i, x), range(j, y), run or tail)
        i, j = x + run, y + run


def _resync(a: str, b: str, i: int, j: int) -> tuple[int, int]:
    for x in _probes(i, len(a) - RESYNC_CHARS):
        if (y := b.find(a[x : x + RESYNC_CHARS], j)) >= 0:
            back = common_suffix_len(a[i:x], b[j:y])
            return x - back, y - back
    return len(a), len(b)


def _probes(first: int, last: int) -> Iterator[int]:
    """Positions that are dense near either end and sparse between, so that they are few."""
    place = first
    while place <= last:
        yield place
        place += 4 + min(place - first, last - place) // 8
