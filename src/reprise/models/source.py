"""What the engine may ask of a model's files, whatever their format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from reprise.backends.weights import Floats, Weight
from reprise.files import Json
from reprise.models.spec import ModelSpec
from reprise.text.tokenizing.tokenizer import Tokenizer


class Checkpoint(Protocol):
    """Tensors by their names in transformers. Each is taken once, and must have the given shape."""

    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int) -> Weight:
        """A matrix, still in its stored format. Several of them come stacked as one."""

    def take_floats(self, name: str, *shape: int) -> Floats: ...

    def ignore(self, *prefixes: str) -> None:
        """Tensors whose names start so may be there, though the model has no use for them."""

    def require_all_taken(self) -> None:
        """A tensor left over is a part of the model that would be ignored in silence."""


class ModelSource(Protocol):
    """Opening one is cheap. Its weights are downloaded when they are first asked for."""

    @property
    def path(self) -> Path: ...

    @property
    def name(self) -> str:
        """Its name on Hugging Face if it has one, or else its path."""

    def config(self) -> dict[str, Any]:
        """In the terms of transformers' config.json. Empty if it has just a tokenizer."""

    def with_overrides(self, overrides: Mapping[str, Any]) -> "ModelSource":
        """The same files, with these changes to their config in place of any earlier ones."""

    def spec(self) -> ModelSpec:
        """Raises ModelError if the model cannot run."""

    def generation_config(self) -> dict[str, Any]: ...

    def side_file(self, name: str, kind: type[Json]) -> Json:
        """A small JSON file that may lie beside the weights. Empty if there is none."""

    def tokenizer(self, chat_template: str | None = None) -> Tokenizer:
        """With the model's chat templates, or the one that is given."""

    def has_tokenizer(self) -> bool: ...

    def check_tokenizer(self) -> None:
        """Raises ModelError if it is of a kind that cannot be used. This is quick."""

    def weight_bytes(self) -> int:
        """The memory that its weights take if they stay in their formats. It downloads none."""

    def alternatives(self) -> dict[str, int]:
        """The same for other quantizations that are to be had, by their names."""

    def is_downloaded(self) -> bool:
        """Whether its weights are on this machine."""

    def weight_files(self) -> list[Path]: ...

    def checkpoint(self) -> Checkpoint: ...

    def vision_config(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """If it has a tower: its whole config and its image processor's, in transformers' terms."""

    def vision_checkpoint(self) -> Checkpoint:
        """The tensors of its towers, without "model." or the name of a module around SigLIP."""
