"""Memory that costs nothing until it is touched, on huge pages where the system has them."""

import mmap
import sys
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

_ALIGNMENT = 64
_CHUNK_BYTES = 256 << 20
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # Python names it from 3.13 on.


def reserve(size: int) -> mmap.mmap:
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # Linux alone has them, and only if so built.
        region.madvise(mmap.MADV_HUGEPAGE)
    return region


class Slots:
    """Equal pieces of memory. If they are `sparse`, only some are ever filled at once."""

    def __init__(self, count: int, size: int, sparse: bool) -> None:
        if sparse:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
            self._region = mmap.mmap(-1, count * size, flags=flags)
            with suppress(AttributeError, OSError):
                self._region.madvise(mmap.MADV_NOHUGEPAGE)
        else:
            self._region = reserve(count * size)
        self.memory = np.frombuffer(self._region, np.uint8)
        self.rows = self.memory.reshape(count, size)

    def discard(self, slots: Iterable[int]) -> None:
        """Give back the pages that lie wholly within these."""
        size = self.rows.shape[1]
        for slot in slots:
            start, stop = slot * size, (slot + 1) * size
            start += -start % mmap.PAGESIZE
            if (length := stop - stop % mmap.PAGESIZE - start) > 0:
                self._region.madvise(mmap.MADV_DONTNEED, start, length)

    def clear(self) -> None:
        self._region.madvise(mmap.MADV_DONTNEED)


class Arena:
    """Hands out consecutive pieces of large regions, so that small matrices share huge pages."""

    def __init__(self) -> None:
        self.used = 0
        self._spare: NDArray[np.uint8] = np.empty(0, np.uint8)

    def allocate(self, size: int) -> NDArray[np.uint8]:
        padded = -(-size // _ALIGNMENT) * _ALIGNMENT
        if padded > len(self._spare):
            self._spare = np.frombuffer(reserve(max(padded, _CHUNK_BYTES)), np.uint8)
        piece, self._spare = self._spare[:size], self._spare[padded:]
        self.used += padded
        return piece
