"""Reading weights from safetensors files."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from reprise.backends.base import Floats
from reprise.errors import ModelError
from reprise.files import read_json

INDEX = "model.safetensors.index.json"
# NumPy has no bfloat16, so it travels as its bits.
_DTYPES = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32}
# Where a model with a vision tower has its text model, before transformers 4.52 and since.
_TEXT_PART = re.compile(r"^(language_model\.)|^model\.language_model\.")


def shard_names(folder: Path) -> list[str]:
    """The files that hold the weights, whether or not they are there yet."""
    if not (folder / INDEX).exists():
        return ["model.safetensors"]
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ModelError(f"{folder / INDEX} has no weight_map. Download the model again.")
    return sorted(set(map(str, weight_map.values())))


class Weights(Protocol):
    """Each tensor is taken once."""

    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int) -> NDArray[Any]:
        """A tensor as it is stored: float32, float16, or bfloat16 as uint16."""

    def take_floats(self, name: str, *shape: int) -> Floats: ...

    def ignore(self, *starts: str) -> None:
        """Tensors whose names start so may be there, though the model has no use for them."""

    def require_all_taken(self) -> None: ...


@dataclass(frozen=True, slots=True)
class _Entry:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]


class Checkpoint:
    """Tensors are mapped one at a time, so loading needs little more memory than the model."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._unread: dict[str, _Entry] = {}
        for name in shard_names(folder):
            self._unread |= _read_header(folder / name)
        if any(_TEXT_PART.match(name) for name in self._unread):
            self._unread = {
                _TEXT_PART.sub(lambda match: "" if match[1] else "model.", name): entry
                for name, entry in self._unread.items()
                if _TEXT_PART.match(name) or name.startswith("lm_head.")
            }
        self.ignore("mtp.")  # A head that drafts tokens.

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> NDArray[Any]:
        entry = self._unread.pop(name, None)
        if entry is None:
            raise ModelError(f"The checkpoint in {self._folder} lacks {name}.")
        if entry.dtype not in _DTYPES:
            raise ModelError(
                f"{name} is stored as {entry.dtype}. Quantized checkpoints are not supported: "
                "use one in bf16, f16 or f32."
            )
        if entry.shape != shape:
            raise ModelError(
                f"{name} has shape {entry.shape}, but config.json implies {shape}. "
                "Use the config that came with these weights."
            )
        return np.memmap(entry.path, _DTYPES[entry.dtype], "r", entry.offset, shape)

    def take_floats(self, name: str, *shape: int) -> Floats:
        vector = np.array(self.take(name, *shape))
        if vector.dtype == np.uint16:
            return (vector.astype(np.uint32) << 16).view(np.float32)
        return vector.astype(np.float32)

    def ignore(self, *starts: str) -> None:
        for name in [name for name in self._unread if name.startswith(starts)]:
            del self._unread[name]

    def require_all_taken(self) -> None:
        """A tensor left over is a part of the model that would be ignored."""
        # Old checkpoints also store the rotary frequencies, which follow from the config.
        if left := sorted(name for name in self._unread if not name.endswith(".inv_freq")):
            raise ModelError(
                f"The checkpoint in {self._folder} holds tensors that its config.json does not "
                f"account for, such as {left[0]}. This variant of the model is not supported."
            )


def _read_header(path: Path) -> dict[str, _Entry]:
    if not path.is_file():
        raise ModelError(
            f"{path} is missing. Reprise reads weights in safetensors only, not GGUF or "
            "PyTorch's .bin."
        )
    # The library checks the file, but hands out only copies, which would double the start-up time.
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (SafetensorError, OSError) as error:
        raise ModelError(f"Cannot read {path}: {error}. Download the model again.") from error
    return {
        name: _Entry(path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
        if name != "__metadata__"
    }
