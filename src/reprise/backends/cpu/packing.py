"""Packing weights for the kernels. Stacked ones share a packed matrix where their formats allow."""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from reprise.backends.base import Activation, Floats
from reprise.backends.cpu import _native
from reprise.backends.cpu.memory import Arena
from reprise.backends.weights import BitField, DenseWeight, Factor, QuantizedWeight, Weight

_SEGMENT = 256  # As in csrc/kernels.h.


class Matrix(NamedTuple):
    parts: list[_native.Matrix]  # Each gives the next of the outputs.
    gate: _native.Activation  # If it is gated.


class Packer:
    def __init__(self, device: _native.Device, dense_format: _native.MatrixFormat) -> None:
        self.memory = Arena()
        self._device, self._dense_format = device, dense_format

    def pack(
        self, weights: Sequence[Weight], bias: Floats | None, gate: Activation | None
    ) -> Matrix:
        if self._dense_format is _native.MatrixFormat.float32:
            weights = list(map(_dense, weights))
        # The kernels compute a gate and its up together, so the two need one format.
        if gate and len(set(map(_kind, weights))) > 1:
            weights = list(map(_widened, weights))
        if gate and len(set(map(_kind, weights))) > 1:
            weights = list(map(_dense, weights))
        parts, start = [], 0
        for _, alike in itertools.groupby(weights, _kind):
            stack = list(alike)
            rows = slice(start, start := start + sum(weight.shape[0] for weight in stack))
            parts.append(self._pack_alike(stack, None if bias is None else bias[rows], bool(gate)))
        return Matrix(parts, _native.Activation[gate or "silu"])

    def _pack_alike(self, stack: list[Weight], bias: Floats | None, gated: bool) -> _native.Matrix:
        common = bias, gated, self.memory.allocate
        if not (quantized := [weight for weight in stack if isinstance(weight, QuantizedWeight)]):
            sources = [_numbers(_dense(weight)) for weight in stack]
            return _native.Matrix(self._device, self._dense_format, sources, *common)
        first, codes = quantized[0], list(map(_codes, quantized))
        coding = _native.Coding[first.coding], first.zero, first.table
        return _native.Matrix(self._device, *coding, first.order, codes, *common)


def _kind(weight: Weight) -> Hashable:
    """Weights of one kind can be packed together."""
    if isinstance(weight, DenseWeight):
        return None
    scales, offsets = (
        tuple((factor.numbers.format, factor.span) for factor in factors)
        for factors in (weight.scales, weight.offsets)
    )
    order = None if weight.order is None else weight.order.tobytes()
    return weight.coding, weight.bits, weight.zero, weight.table, scales, offsets, order


def _dense(weight: Weight) -> DenseWeight:
    return weight if isinstance(weight, DenseWeight) else DenseWeight("float32", weight.floats())


def _widened(weight: Weight) -> Weight:
    """The same weights in a format that holds all the integer ones, at 12 bits each."""
    if isinstance(weight, DenseWeight) or weight.coding == "e4m3":
        return weight
    values, scales = weight.values().astype(np.int16), weight.product(weight.scales, 16)
    offsets = weight.product(weight.offsets, 16) if weight.offsets else np.zeros_like(scales)
    if weight.coding == "unsigned" and weight.bits == 8:
        values, offsets = values + weight.zero - 128, offsets + (weight.zero - 128) * scales
    return QuantizedWeight(
        format=weight.format,
        fields=(BitField(values.astype(np.uint8)[:, None], 8),),
        coding="signed",
        scales=(Factor(DenseWeight("float32", scales), 16),),
        offsets=(Factor(DenseWeight("float32", offsets), 16),),
        order=weight.order,
    )


def _numbers(weight: DenseWeight) -> tuple[_native.Encoding, np.ndarray]:
    return _native.Encoding[weight.format], np.ascontiguousarray(weight.data).view(np.uint8)


def _codes(weight: QuantizedWeight) -> _native.Codes:
    inputs = weight.shape[1]

    def fitted(factor: Factor) -> tuple[tuple[_native.Encoding, np.ndarray], int]:
        """The kernels take spans that divide a segment, so a longer one is repeated."""
        span = _SEGMENT if factor.span >= inputs else int(np.gcd(factor.span, _SEGMENT))
        columns = np.arange(0, inputs, span) // factor.span
        numbers = factor.numbers
        if span != factor.span:
            numbers = DenseWeight(numbers.format, numbers.data[:, columns])
        return _numbers(numbers), span

    def strided(field: BitField) -> np.ndarray:
        """Only the bytes within a block must be consecutive."""
        return field.data if field.data.strides[2] == 1 else np.ascontiguousarray(field.data)

    fields = [(strided(field), field.bits, field.run) for field in weight.fields]
    return _native.Codes(
        fields, list(map(fitted, weight.scales)), list(map(fitted, weight.offsets))
    )
