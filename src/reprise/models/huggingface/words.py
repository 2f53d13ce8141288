"""Rearranging codes that are packed into 32-bit words, lowest bits first, without changing any.

The work goes a band at a time, so that it stays in the processor's cache and needs little memory.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reprise.backends.weights import BitField

Words = NDArray[np.uint32]
_BAND = 32


def unpack(words: Words, bits: int, chosen: NDArray[Any]) -> Words:
    """Some codes of each row: from [word][row] to [code][row]. A code may lie in two words."""
    index, shift = np.divmod(chosen * bits, 32)
    shifts = shift.astype(np.uint32)[:, None]
    codes: Words = words[index]
    codes >>= shifts
    if (split := shift + bits > 32).any():
        codes[split] |= words[index[split] + 1] << (32 - shifts[split])
    codes &= 2**bits - 1
    return codes


def by_row(words: Words, bits: int, inputs: int, order: NDArray[np.int32] | None) -> BitField:
    """From [word][row], in the given order, and widened if bytes would not hold whole codes."""
    width: Any = next(n for n in (2, 4, 8) if n >= bits and inputs * n % 8 == 0)
    if width != bits or order is not None:
        words = _repack(
            _transposed(words.T), bits, width, np.arange(inputs) if order is None else order
        )
    return BitField(_transposed(words).view(np.uint8)[:, None, : inputs * width // 8], width)


def awq_columns(count: int) -> NDArray[np.intp]:
    """Where each output's code is. A word has those of four even outputs, then of the odd ones."""
    return np.arange(count).reshape(-1, 2, 4).swapaxes(1, 2).ravel()


def awq_by_row(words: Words) -> BitField:
    """From AWQ's [input][word], in which a word has 4 bits for each of 8 outputs."""
    inputs, count = words.shape
    # Output 8w + 4h + 2n + p is in nibble n of byte 2p + h of word w.
    rows = np.empty((count, 2, 2, 2, inputs // 2), np.uint8)
    for band in _bands(inputs // 2):
        even, odd = words[0::2][band], words[1::2][band]
        low = even & 0x0F0F0F0F | odd << 4 & 0xF0F0F0F0
        high = even >> 4 & 0x0F0F0F0F | odd & 0xF0F0F0F0
        for nibble, pairs in enumerate((low, high)):
            rows[:, :, nibble, :, band] = (
                pairs.view(np.uint8).reshape(-1, count, 2, 2).T.transpose(2, 0, 1, 3)
            )
    return BitField(rows.reshape(8 * count, 1, -1), 4)


def _repack(words: Words, bits: int, width: int, chosen: NDArray[Any]) -> Words:
    """The chosen codes, at `width` bits each. Both are [word][row]."""
    per_word = 32 // width
    slots = np.pad(chosen, (0, -len(chosen) % per_word)).reshape(-1, per_word)
    packed = np.zeros((len(slots), words.shape[1]), np.uint32)
    for band in _bands(len(slots)):
        for slot in range(per_word):
            packed[band] |= unpack(words, bits, slots[band, slot]) << slot * width
    return packed


def _transposed(words: Words) -> Words:
    """With consecutive rows. It is several times as fast as NumPy's copy of a whole matrix."""
    if words.T.flags.c_contiguous:
        return words.T
    result = np.empty(words.shape[::-1], np.uint32)
    for band in _bands(len(words)):
        result[:, band] = words[band].T
    return result


def _bands(count: int) -> Iterator[slice]:
    return (slice(start, start + _BAND) for start in range(0, count, _BAND))
