"""Reading weights from safetensors files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16, which safetensors asks for by name.
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from reprise.errors import ModelError
from reprise.files import read_json

INDEX = "model.safetensors.index.json"


def shard_names(folder: Path) -> list[str]:
    """The files that hold the weights, whether or not they are there yet."""
    weight_map = read_json(folder / INDEX, optional=True).get("weight_map")
    return sorted(set(weight_map.values())) if weight_map else ["model.safetensors"]


class Checkpoint:
    """Tensors are read one at a time, so loading needs little more memory than the model."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._unread: dict[str, Any] = {}
        for name in shard_names(folder):
            if not (folder / name).is_file():
                raise ModelError(
                    f"{folder} has no {name}. Reprise reads weights in safetensors only, "
                    "not GGUF or PyTorch's .bin."
                )
            with self._reading(name):
                shard: Any = safe_open(folder / name, framework="numpy", backend="pread")
                self._unread |= dict.fromkeys(shard.keys(), shard)

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> NDArray[Any]:
        shard = self._unread.pop(name, None)
        if shard is None:
            raise ModelError(f"The checkpoint in {self._folder} lacks {name}.")
        found = shard.get_slice(name)
        if found.get_dtype() not in ("BF16", "F16", "F32"):
            raise ModelError(
                f"{name} is stored as {found.get_dtype()}. Quantized checkpoints are not "
                "supported: use one in bf16, f16 or f32."
            )
        if tuple(found.get_shape()) != shape:
            raise ModelError(
                f"{name} has shape {found.get_shape()}, but config.json implies {list(shape)}. "
                "Use the config that came with these weights."
            )
        with self._reading(name):
            tensor: NDArray[Any] = shard.get_tensor(name)
        return tensor

    def require_all_taken(self) -> None:
        """A tensor left over is a part of the model that would be ignored."""
        # Old checkpoints also store the rotary frequencies, which follow from the config.
        if left := sorted(name for name in self._unread if not name.endswith(".inv_freq")):
            raise ModelError(
                f"The checkpoint in {self._folder} holds tensors that its config.json does not "
                f"account for, such as {left[0]}. This variant of the model is not supported."
            )

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, OSError) as error:
            raise ModelError(
                f"Cannot read {name} in {self._folder}: {error}. Download the model again."
            ) from error
