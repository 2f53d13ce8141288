"""The header of a GGUF file: its metadata, and where each tensor lies.

The gguf package's reader makes two arrays for each string, which takes ten seconds on Llama 3's
vocabulary. It also believes the counts that it reads, and needs the whole file on disk. This one
checks each count against the bytes that are left, and reads no further than it must.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from reprise.errors import ModelError

_MAX_HEADER_BYTES = 128 << 20  # Gemma 4's is the largest so far, at 15 MiB.
_MAX_ENTRIES = 1 << 16  # Of metadata, and of tensors.
_MAX_DIMENSIONS = 4
_FIRST_READ = 1 << 20
_NUMBERS: dict[int, np.dtype[Any]] = {
    kind: np.dtype(kind.name.lower())
    for kind in GGUFValueType
    if kind not in (GGUFValueType.STRING, GGUFValueType.ARRAY)
}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class File:
    path: Path  # Where it is, or where it will be once it has been downloaded.
    size: int
    read: Callable[[int, int], bytes]  # From a start to a stop.

    @classmethod
    def on_disk(cls, path: Path) -> "File":
        def read(start: int, stop: int) -> bytes:
            try:
                with path.open("rb") as file:
                    file.seek(start)
                    return file.read(stop - start)
            except OSError as error:
                raise ModelError(f"Cannot read {path}: {error.strerror}.") from error

        return cls(path, path.stat().st_size, read)

    def damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self.path} is damaged or cut short: {cause}. Download it again.")


@dataclass(frozen=True, slots=True)
class Tensor:
    file: File
    start: int
    kind: GGMLQuantizationType
    shape: tuple[int, ...]  # In NumPy's order, which is the reverse of the file's.

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.kind]
        return self.shape[-1] // weights * size

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.row_bytes


@dataclass(frozen=True, slots=True)
class Strings:
    """A list that is left as the file has it until it is needed, since it may be a vocabulary."""

    count: int
    data: bytes

    def __repr__(self) -> str:
        return f"a list of {self.count} strings"

    def decode(self) -> list[str]:
        data, length_at, strings, stop = self.data, _LENGTH.unpack_from, [], 0
        for _ in range(self.count):
            start = stop + 8
            stop = start + length_at(data, stop)[0]
            strings.append(data[start:stop].decode(errors="replace"))
        return strings


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]  # Numbers, strings, arrays of numbers, and `Strings`.
    tensors: dict[str, Tensor]


def read_header(file: File) -> Header:
    """Each tensor that it lists is of a known type, and lies within the file, on its own."""
    cursor = _Cursor(file)
    if file.size < 4 or cursor.take(4) != b"GGUF":
        raise ModelError(
            f"{file.path} is not a GGUF file. Download it again, or give a model's folder."
        )
    if (version := cursor.integer(4)) not in (2, 3):
        cause = "is big-endian" if version % 2**16 == 0 else f"is of GGUF version {version}"
        raise ModelError(f"{file.path} {cause}. Use a little-endian file of version 2 or 3.")
    tensor_count, key_count = cursor.integer(8), cursor.integer(8)
    if max(tensor_count, key_count) > _MAX_ENTRIES:
        raise file.damaged(f"it claims {tensor_count:,} tensors and {key_count:,} keys")
    metadata = {cursor.string(): cursor.value() for _ in range(key_count)}
    entries = {cursor.string(): cursor.entry() for _ in range(tensor_count)}
    if (len(entries), len(metadata)) != (tensor_count, key_count):
        raise file.damaged("it has two keys or two tensors of one name")

    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment <= 0 or alignment % 8:
        raise file.damaged(f"its alignment is {alignment!r:.40}")
    base = taken = cursor.position + -cursor.position % alignment
    tensors = {}
    for name, (offset, kind, shape) in sorted(entries.items(), key=lambda item: item[1]):
        if kind not in GGML_QUANT_SIZES:
            raise unsupported_type(file, name, f"number {kind}")
        tensor = tensors[name] = Tensor(file, base + offset, GGMLQuantizationType(kind), shape)
        if not tensor.rows * tensor.row_bytes or shape[-1] % GGML_QUANT_SIZES[tensor.kind][0]:
            raise file.damaged(f"{name!r} cannot have the shape {shape} in {tensor.kind.name}")
        if tensor.start != taken + -taken % alignment:  # llama.cpp allows no gap either.
            raise file.damaged(f"{name!r} does not start where the tensor before it ends")
        taken = tensor.stop
    if tensors and taken > file.size:
        raise file.damaged(f"its tensors need {taken:,} bytes, and it has {file.size:,}")
    return Header(metadata, tensors)


def unsupported_type(file: File, name: str, kind: str) -> ModelError:
    return ModelError(
        f"{file.path} stores {name!r} in the type {kind}, which is not supported. Use another "
        "quantization of the model, such as Q4_K_M."
    )


class _Cursor:
    def __init__(self, file: File) -> None:
        self._file, self._data, self.position = file, bytearray(), 0

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        self._read_to(self.position)
        return bytes(self._data[start : self.position])

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def string(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def entry(self) -> tuple[int, int, tuple[int, ...]]:
        """A tensor's offset, type and shape."""
        if not 1 <= (dimensions := self.integer(4)) <= _MAX_DIMENSIONS:
            raise self._file.damaged(f"it has a tensor of {dimensions} dimensions")
        shape = tuple(self.integer(8) for _ in range(dimensions))[::-1]
        kind = self.integer(4)
        return self.integer(8), kind, shape

    def value(self) -> Any:
        kind = self.integer(4)
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY:
            (number,) = self._numbers(kind, 1)
            # By way of its digits, so that a float32's 0.6 does not become 0.60000002.
            return float(str(number)) if kind == GGUFValueType.FLOAT32 else number.item()
        kind, count = self.integer(4), self.integer(8)
        return self._strings(count) if kind == GGUFValueType.STRING else self._numbers(kind, count)

    def _numbers(self, kind: int, count: int) -> Any:
        if kind not in _NUMBERS:
            raise self._file.damaged(f"it has a value of the unknown type {kind}")
        return np.frombuffer(self.take(count * _NUMBERS[kind].itemsize), _NUMBERS[kind])

    def _strings(self, count: int) -> Strings:
        data, length_at, stop = self._data, _LENGTH.unpack_from, self.position
        self._read_to(stop + 8 * count)
        for _ in range(count):
            if stop + 8 > len(data):
                self._read_to(stop + 8)
            stop += 8 + length_at(data, stop)[0]
        return Strings(count, self.take(stop - self.position))

    def _read_to(self, stop: int) -> None:
        file, start = self._file, len(self._data)
        if start < stop <= min(file.size, _MAX_HEADER_BYTES):
            self._data += file.read(start, min(file.size, max(stop, 2 * start, _FIRST_READ)))
        if stop > len(self._data):
            raise file.damaged(f"its header runs on to byte {stop:,}, and it has {file.size:,}")
