"""The tensors of safetensors files, each mapped when it is asked for."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from reprise.backends.weights import Encoding
from reprise.errors import ModelError

FLOATS: dict[str, Encoding] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
# Where NumPy lacks a type, an array holds its bits.
_DTYPES = {"F32": "f4", "F16": "f2", "BF16": "u2", "F8_E4M3": "u1", "F8_E8M0": "u1"}
_DTYPES |= {"I64": "i8", "I32": "i4", "I8": "i1", "U8": "u1"}


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    offset: int

    def of_type(self, *dtypes: str) -> Self:
        if self.dtype not in dtypes:
            raise ModelError(
                f"{self.name} is stored as {self.dtype}, where {' or '.join(dtypes)} is supported. "
                "Check that config.json came with these weights, or use another checkpoint."
            )
        return self

    def of_shape(self, *shape: int) -> Self:
        if self.shape != shape:
            raise self.misfit(f"implies {shape}")
        return self

    def misfit(self, expectation: str) -> ModelError:
        return ModelError(
            f"{self.name} has shape {self.shape}, but config.json {expectation}. "
            "Use the config that came with these weights."
        )

    def read(self) -> NDArray[Any]:
        dtype = _DTYPES[self.of_type(*_DTYPES).dtype]
        return np.asarray(np.memmap(self.path, dtype, "r", self.offset, self.shape or 1))


class Tensors(dict[str, Tensor]):
    """Those of a checkpoint that have not been taken yet."""

    def __init__(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        super().__init__(tensors)
        self.folder = folder

    def take(self, *names: str) -> Tensor:
        """One that may go by any of these names."""
        for name in names:
            if name in self:
                return self.pop(name)
        raise ModelError(f"The checkpoint in {self.folder} lacks {' or '.join(names)}.")

    def take_if_there(self, name: str, required: bool = False) -> Tensor | None:
        return self.take(name) if required or name in self else None


def read_header(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise ModelError(
            f"{path} is missing. Reprise reads weights in safetensors only, or from a GGUF file, "
            "and not from PyTorch's .bin."
        )
    # The library checks the file, but hands out only copies, which would double the start-up time.
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (SafetensorError, OSError) as error:
        raise ModelError(f"Cannot read {path}: {error}. Download the model again.") from error
    header.pop("__metadata__", None)
    return {
        name: Tensor(name, of["dtype"], tuple(of["shape"]), path, start + of["data_offsets"][0])
        for name, of in header.items()
    }
