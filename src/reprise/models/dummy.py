"""Random weights, for timing a model's shape without downloading it."""

import math
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reprise.backends.base import Floats

# Drawing billions of numbers takes minutes, so a prime number of them repeats.
_PERIOD = 1_048_573


class DummyWeights:
    """The same for a name every time, so that what they compute can be stored."""

    def __init__(self) -> None:
        numbers = 0.02 * np.random.RandomState(0).standard_normal(_PERIOD).astype(np.float32)
        self._bfloat16 = (numbers.view(np.uint32) >> 16).astype(np.uint16)

    def __contains__(self, name: str) -> bool:
        return False

    def take(self, name: str, *shape: int) -> NDArray[Any]:
        size, start = math.prod(shape), zlib.crc32(name.encode()) % _PERIOD
        return np.resize(np.roll(self._bfloat16, start)[:size], shape)

    def take_floats(self, name: str, *shape: int) -> Floats:
        return np.full(shape, "bias" not in name, np.float32)

    def ignore(self, *starts: str) -> None: ...

    def require_all_taken(self) -> None: ...
