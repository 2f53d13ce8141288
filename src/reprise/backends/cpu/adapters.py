"""The adapters of one product, in slots as csrc/kernels.h lays them out."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from reprise.backends.base import Bytes, Floats, LowRank
from reprise.backends.cpu.memory import Arena

_STRIP = 16
_HEADER = np.dtype({"names": ["rank", "scale"], "formats": ["i4", "f4"], "itemsize": 64})
_PEAK_EXPONENT = 15  # Of float16.


class CpuAdapters:
    def __init__(
        self, memory: Arena, inputs: int, widths: Sequence[int], count: int, rank: int, dtype: type
    ) -> None:
        self.is_float32, self._dtype = dtype is np.float32, dtype
        self.parts: list[tuple[Bytes, int]] = []
        for width in widths:
            weights = _padded(rank) * (inputs + _padded(width))
            size = _HEADER.itemsize + weights * np.dtype(dtype).itemsize
            self.parts.append((memory.allocate((1 + count) * size).reshape(-1, size), width))

    def pack(self, parts: Sequence[LowRank | None]) -> list[bytes]:
        return [self._packed(part) if part else bytes(_HEADER.itemsize) for part in parts]

    def load(self, slot: int, packed: list[bytes]) -> None:
        for (slots, _), own in zip(self.parts, packed, strict=True):
            slots[slot, : len(own)] = np.frombuffer(own, np.uint8)

    def _packed(self, part: LowRank) -> bytes:
        """Each matrix is scaled by a power of two to fill float16's range, so little is rounded."""
        shifts = [math.frexp(np.abs(matrix).max())[1] - _PEAK_EXPONENT for matrix in part]
        header = np.zeros(1, _HEADER)
        header[0] = len(part.down), 2.0 ** sum(shifts)
        scaled = (np.ldexp(matrix, -shift) for matrix, shift in zip(part, shifts, strict=True))
        return b"".join([header.tobytes(), *map(self._in_strips, scaled)])

    def _in_strips(self, matrix: Floats) -> bytes:
        outputs, inputs = matrix.shape
        padded: NDArray[np.floating] = np.zeros((_padded(outputs), inputs), self._dtype)
        padded[:outputs] = matrix
        return padded.reshape(-1, _STRIP, inputs).swapaxes(1, 2).tobytes()


def _padded(size: int) -> int:
    return -(-size // _STRIP) * _STRIP
