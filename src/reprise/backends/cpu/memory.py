"""Memory that costs nothing until it is touched, on huge pages where the system has them."""

import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

_ALIGNMENT = 64
_CHUNK_BYTES = 256 << 20


def reserve(size: int) -> mmap.mmap:
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # Linux alone has them, and only if so built.
        region.madvise(mmap.MADV_HUGEPAGE)
    return region


def aligned_floats(rows: int, width: int) -> NDArray[np.float32]:
    """Unlike an arena's, this memory is freed with the array."""
    memory = np.empty(rows * width + _ALIGNMENT // 4, np.float32)
    return memory[-memory.ctypes.data % _ALIGNMENT // 4 :][: rows * width].reshape(rows, width)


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
