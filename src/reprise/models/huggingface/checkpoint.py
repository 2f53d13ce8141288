"""Reading weights from safetensors files."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from reprise.backends.weights import DTYPES, DenseWeight, Encoding, Floats, Weight
from reprise.errors import ModelError
from reprise.files import read_json

INDEX = "model.safetensors.index.json"
_ENCODINGS: dict[str, Encoding] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
# Where a model with a vision tower has its text model, before transformers 4.52 and since.
_TEXT_PART = re.compile(r"^(language_model\.)|^model\.language_model\.")


def shard_paths(folder: Path) -> list[Path]:
    """The files that hold the weights, whether or not they are there yet."""
    if not (folder / INDEX).exists():
        return [folder / "model.safetensors"]
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ModelError(f"{folder / INDEX} has no weight_map. Download the model again.")
    return [folder / name for name in sorted(set(map(str, weight_map.values())))]


@dataclass(frozen=True, slots=True)
class _Entry:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]


class SafetensorsCheckpoint:
    """Tensors are mapped one at a time, so loading needs little more memory than the model."""

    def __init__(self, folder: Path, files: list[Path]) -> None:
        self._folder = folder
        self._unread: dict[str, _Entry] = {}
        for path in files:
            self._unread |= _read_header(path)
        if any(_TEXT_PART.match(name) for name in self._unread):
            self._unread = {
                _TEXT_PART.sub(lambda match: "" if match[1] else "model.", name): entry
                for name, entry in self._unread.items()
                if _TEXT_PART.match(name) or name.startswith("lm_head.")
            }
        self.ignore("mtp.")  # A head that drafts tokens.

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> Weight:
        entry = self._unread.pop(name, None)
        if entry is None:
            raise ModelError(f"The checkpoint in {self._folder} lacks {name}.")
        if entry.dtype not in _ENCODINGS:
            raise ModelError(
                f"{name} is stored as {entry.dtype}. Quantized checkpoints are not supported: "
                "use one in bf16, f16 or f32."
            )
        if entry.shape != shape:
            raise ModelError(
                f"{name} has shape {entry.shape}, but config.json implies {shape}. "
                "Use the config that came with these weights."
            )
        encoding = _ENCODINGS[entry.dtype]
        data = np.memmap(entry.path, DTYPES[encoding], "r", entry.offset, shape)
        return DenseWeight(encoding, data.reshape(-1, shape[-1]))

    def take_floats(self, name: str, *shape: int) -> Floats:
        return self.take(name, *shape).floats().reshape(shape)

    def ignore(self, *prefixes: str) -> None:
        for name in [name for name in self._unread if name.startswith(prefixes)]:
            del self._unread[name]

    def require_all_taken(self) -> None:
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
