"""A folder in the transformers format, as a `ModelSource`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reprise.errors import InvalidValue, ModelError
from reprise.files import read_json
from reprise.models.families import read_spec
from reprise.models.huggingface.checkpoint import SafetensorsCheckpoint, shard_paths
from reprise.models.huggingface.quantization import (
    Quantization,
    read_quantization,
    with_quantization,
)
from reprise.models.huggingface.tokenizer import read_tokenizer
from reprise.models.size import count_weights
from reprise.models.spec import ModelSpec
from reprise.text.tokenizing.tokenizer import Tokenizer


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    name: str
    download: Callable[[], object] | None = None  # Fetches the weights into the folder.

    def config(self) -> dict[str, Any]:
        config = read_json(self.path / "config.json", optional=True)
        return config and with_quantization(config, self.path)

    def spec(self) -> ModelSpec:
        return self._read_config()[0]

    def generation_config(self) -> dict[str, Any]:
        return read_json(self.path / "generation_config.json", optional=True)

    def tokenizer(self, chat_template: str | None = None) -> Tokenizer:
        return read_tokenizer(self.path, chat_template)

    def has_tokenizer(self) -> bool:
        return any(self.path.glob("tokenizer*"))

    def check_tokenizer(self) -> None:
        """Any tokenizer.json will do."""

    def weight_bytes(self) -> int:
        """At the least, since only the tensors tell which layers are left in 16 bits."""
        spec, quantization = self._read_config()
        return count_weights(spec) * (quantization.fewest_bits if quantization else 16) // 8

    def alternatives(self) -> dict[str, int]:
        return {}

    def weight_files(self) -> list[Path]:
        if self.download and not all(path.exists() for path in shard_paths(self.path)):
            self.spec()  # A model that cannot run is refused before its gigabytes arrive.
            self.download()
        return shard_paths(self.path)

    def checkpoint(self) -> SafetensorsCheckpoint:
        return SafetensorsCheckpoint(self.path, self.weight_files(), self._read_config()[1])

    def _read_config(self) -> tuple[ModelSpec, Quantization | None]:
        path = self.path / "config.json"
        config = with_quantization(read_json(path), self.path)
        try:
            # The architecture comes first, since no other format would help one that is unknown.
            spec, quantization = read_spec(config), read_quantization(config)
        except InvalidValue as error:
            raise ModelError(f"Cannot run the model of {path}: {error}") from error
        if quantization:
            spec = replace(spec, quantization=quantization.name, quant_method=quantization.method)
        return spec, quantization
