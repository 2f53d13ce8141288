"""Weights as a checkpoint stores them, on their way to a backend."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Encoding = Literal["float32", "float16", "bfloat16"]
# NumPy has no bfloat16, so arrays hold its bits.
DTYPES: dict[Encoding, type] = {"float32": np.float32, "float16": np.float16, "bfloat16": np.uint16}


@dataclass(frozen=True, slots=True)
class Weight:
    """A matrix with a row for each output. Its data is usually mapped from a file."""

    format: Encoding
    data: NDArray[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def rows(self, chosen: slice | NDArray[np.intp]) -> Self:
        return replace(self, data=self.data[chosen])

    def columns(self, start: int, stop: int) -> Self:
        return replace(self, data=self.data[:, start:stop])

    def floats(self) -> Floats:
        if self.format == "bfloat16":
            return (np.array(self.data, np.uint32) << 16).view(np.float32)
        return np.array(self.data, np.float32)
