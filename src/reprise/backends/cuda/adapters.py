"""The adapters of one product, as two grouped products that have a member for each slot."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from triton import cdiv

from reprise.backends.base import LowRank, Stack
from reprise.backends.cuda.device import Device
from reprise.backends.cuda.packing import Matrix, Packer
from reprise.backends.weights import DenseWeight

_RANK_UNIT = 16
_Packed = list[tuple[torch.Tensor, ...] | None]  # Each part's two matrices, on the host.


class CudaAdapters:
    """The parts' first matrices are stacked, and their second ones lie along a diagonal.

    Slot 0 is all zeros. Until it is loaded, slot 1 holds noise for check/ to work on.
    """

    def __init__(
        self, device: Device, inputs: int, widths: Sequence[int], count: int, rank: int
    ) -> None:
        self._dtype, self._rank = device.dtype, cdiv(rank, _RANK_UNIT) * _RANK_UNIT
        self._columns = list(accumulate(widths, initial=0))
        inner = len(widths) * self._rank
        self.downs = _slots(device, count, inner, inputs)
        self.ups = _slots(device, count, sum(widths), inner)

    def pack(self, parts: Sequence[LowRank | None]) -> _Packed:
        return [part and tuple(torch.tensor(m, dtype=self._dtype) for m in part) for part in parts]

    def load(self, slot: int, packed: _Packed) -> None:
        downs, ups = (_members(matrix)[slot].zero_() for matrix in (self.downs, self.ups))
        for number, (part, column) in enumerate(zip(packed, self._columns, strict=False)):
            if part:
                (down, up), first = part, number * self._rank
                downs[first : first + len(down), : down.shape[1]].copy_(down)
                ups[column : column + len(up), first : first + len(down)].copy_(up)


def _slots(device: Device, count: int, outputs: int, inputs: int) -> Matrix:
    zeros = DenseWeight("float32", np.zeros((outputs, inputs), np.float32))
    matrix = Packer(device, rounds=False).pack([Stack([zeros])] * (1 + count), None)
    noise = torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(0))
    _members(matrix)[1, :, :inputs].copy_(noise * inputs**-0.5)
    return matrix


def _members(matrix: Matrix) -> torch.Tensor:
    ((shape, _, planes, *_),) = matrix.parts
    members: torch.Tensor = planes.low.view(shape.members, shape.outputs, -1)
    return members
