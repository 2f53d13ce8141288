"""Weights as a checkpoint stores them, on their way to a backend.

There are many quantized formats and few kernels. So a format's reader does no arithmetic. It says
where the bits of each code lie and which numbers scale them, and the backend packs from that.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Rows = slice | NDArray[np.intp]
# An exponent is a byte that stands for 2^(byte - 128).
Encoding = Literal["float32", "float16", "bfloat16", "int8", "exponent"]
# NumPy has no bfloat16, so arrays hold its bits.
DTYPES: dict[Encoding, type] = {
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": np.uint16,
    "int8": np.int8,
    "exponent": np.uint8,
}


@dataclass(frozen=True, slots=True)
class DenseWeight:
    """A matrix with a row for each output. Its data is usually mapped from a file."""

    format: Encoding
    data: NDArray[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def rows(self, chosen: Rows) -> Self:
        return replace(self, data=self.data[chosen])

    def columns(self, start: int, stop: int) -> Self:
        return replace(self, data=self.data[:, start:stop])

    def transposed(self) -> Self:
        return replace(self, data=self.data.T)

    def floats(self) -> Floats:
        if self.format == "bfloat16":
            return (np.array(self.data, np.uint32) << 16).view(np.float32)
        if self.format == "exponent":
            return np.ldexp(np.float32(1), self.data.astype(np.int32) - 128, dtype=np.float32)
        return np.array(self.data, np.float32)


@dataclass(frozen=True, slots=True)
class BitField:
    """Some bits of each weight's code.

    Each `run` bytes hold several runs of consecutive codes, the first in their lowest bits. With 4
    bits and a run of 16, byte i holds codes i and 16 + i. With a run of 1, it holds 2i and 2i + 1.
    """

    data: NDArray[np.uint8]  # [row][block][byte]. Other data may lie between the blocks.
    bits: Literal[1, 2, 4, 8]
    run: int = 1

    @property
    def block_codes(self) -> int:
        return int(self.data.shape[2]) * 8 // self.bits

    def unpack(self) -> NDArray[np.uint8]:
        """As [row][code]."""
        runs = self.data.reshape(len(self.data), -1, 1, self.run)
        shifts = np.arange(0, 8, self.bits, dtype=np.uint8)[:, None]
        codes: NDArray[np.uint8] = (runs >> shifts) & np.uint8(2**self.bits - 1)
        return codes.reshape(len(self.data), -1)


@dataclass(frozen=True, slots=True)
class Factor:
    """A number for each row and each `span` consecutive codes. The last span may be cut short."""

    numbers: DenseWeight
    span: int  # A multiple of 16, or the whole row.


@dataclass(frozen=True, slots=True, kw_only=True)
class QuantizedWeight:
    """weight = value(code) * the product of `scales` - the product of `offsets`, if it has any.

    By `coding`, a code's value is itself less `zero`, an int8, its entry in `table`, or an FP8.
    """

    format: str  # As its makers call it.
    fields: tuple[BitField, ...]  # One or two. The first has the code's lowest bits.
    coding: Literal["unsigned", "signed", "table", "e4m3"] = "unsigned"
    zero: int = 0
    table: tuple[int, ...] = ()  # Sixteen int8s.
    scales: tuple[Factor, ...]  # One or two.
    offsets: tuple[Factor, ...] = ()  # Up to two.
    # Which input each column of codes multiplies, if they are not in the inputs' order.
    order: NDArray[np.int32] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        rows, blocks, _ = self.fields[0].data.shape
        return rows, blocks * self.fields[0].block_codes

    @property
    def bits(self) -> int:
        return sum(field.bits for field in self.fields)

    def rows(self, chosen: Rows) -> Self:
        def of_rows(factors: Sequence[Factor]) -> tuple[Factor, ...]:
            return tuple(Factor(factor.numbers.rows(chosen), factor.span) for factor in factors)

        fields = tuple(replace(field, data=field.data[chosen]) for field in self.fields)
        return replace(
            self, fields=fields, scales=of_rows(self.scales), offsets=of_rows(self.offsets)
        )

    def columns(self, start: int, stop: int) -> "Weight":
        """Still quantized, if the cuts fall between blocks."""
        spans = [factor.span for factor in (*self.scales, *self.offsets)]
        unit = math.lcm(*(field.block_codes for field in self.fields), *spans)
        if start % unit or stop % unit or self.order is not None:
            return DenseWeight("float32", self.floats()[:, start:stop].copy())

        def cut(factors: Sequence[Factor]) -> tuple[Factor, ...]:
            return tuple(
                Factor(f.numbers.columns(start // f.span, stop // f.span), f.span) for f in factors
            )

        fields = tuple(
            replace(f, data=f.data[:, start // f.block_codes : stop // f.block_codes])
            for f in self.fields
        )
        return replace(self, fields=fields, scales=cut(self.scales), offsets=cut(self.offsets))

    def values(self) -> NDArray[Any]:
        """Each code's value, before it is scaled."""
        low, *high = self.fields
        codes = low.unpack() | (high[0].unpack() << low.bits) if high else low.unpack()
        if self.coding == "unsigned":
            return codes.astype(np.int16) - self.zero
        if self.coding == "signed":
            return codes.view(np.int8)
        return (E4M3 if self.coding == "e4m3" else np.array(self.table, np.int8))[codes]

    def product(self, factors: Sequence[Factor], span: int = 1) -> Floats:
        """Of some factors, for each row and each `span` codes."""
        starts = np.arange(0, self.shape[1], span)
        each = [factor.numbers.floats()[:, starts // factor.span] for factor in factors]
        return math.prod(each[1:], start=each[0])

    def floats(self) -> Floats:
        weights: Floats = self.values() * self.product(self.scales)
        if self.offsets:
            weights -= self.product(self.offsets)
        return weights if self.order is None else weights[:, np.argsort(self.order)]


Weight = DenseWeight | QuantizedWeight


def dense(weight: Weight) -> DenseWeight:
    return weight if isinstance(weight, DenseWeight) else DenseWeight("float32", weight.floats())


def kind_of(weight: Weight) -> Hashable:
    """Weights of one kind can be packed together."""
    if isinstance(weight, DenseWeight):
        return None
    scales, offsets = (
        tuple((factor.numbers.format, factor.span) for factor in factors)
        for factors in (weight.scales, weight.offsets)
    )
    order = None if weight.order is None else weight.order.tobytes()
    return weight.coding, weight.bits, weight.zero, weight.table, scales, offsets, order


def _e4m3() -> Floats:
    sign, exponent, mantissa = np.unravel_index(np.arange(256), (2, 16, 8))
    size = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    return np.where(size > 448, np.nan, np.where(sign, -size, size)).astype(np.float32)


E4M3 = _e4m3()  # The value of each byte as an FP8.
# Twice the value of each FP4 (E2M1), to make them integers.
FP4 = tuple(sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))


def with_halves_paired(weight: Weight, head_dim: int) -> Weight:
    """Of queries or keys in which the dimensions that turn together are neighbours."""
    rows = np.arange(weight.shape[0]).reshape(-1, head_dim // 2, 2)
    return weight.rows(rows.swapaxes(1, 2).ravel())
