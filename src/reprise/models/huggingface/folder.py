"""A folder in the transformers format, as a `ModelSource`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reprise.errors import InvalidValue, ModelError
from reprise.files import read_json
from reprise.models.families import read_spec
from reprise.models.huggingface.checkpoint import SafetensorsCheckpoint, shard_paths
from reprise.models.huggingface.tokenizer import read_tokenizer
from reprise.models.spec import ModelSpec
from reprise.text.tokenizing.tokenizer import Tokenizer


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    name: str
    download: Callable[[], object] | None = None  # Fetches the weights into the folder.

    def config(self) -> dict[str, Any]:
        return read_json(self.path / "config.json", optional=True)

    def spec(self) -> ModelSpec:
        path = self.path / "config.json"
        config = read_json(path)
        try:
            _refuse_quantization(config)
            return read_spec(config)
        except InvalidValue as error:
            raise ModelError(f"Cannot run the model of {path}: {error}") from error

    def generation_config(self) -> dict[str, Any]:
        return read_json(self.path / "generation_config.json", optional=True)

    def tokenizer(self, chat_template: str | None = None) -> Tokenizer:
        return read_tokenizer(self.path, chat_template)

    def has_tokenizer(self) -> bool:
        return any(self.path.glob("tokenizer*"))

    def weight_files(self) -> list[Path]:
        if self.download and not all(path.exists() for path in shard_paths(self.path)):
            self.spec()  # A model that cannot run is refused before its gigabytes arrive.
            self.download()
        return shard_paths(self.path)

    def checkpoint(self) -> SafetensorsCheckpoint:
        return SafetensorsCheckpoint(self.path, self.weight_files())


def _refuse_quantization(config: dict[str, Any]) -> None:
    for name in ("quantization_config", "compression_config", "quantization"):
        if quantization := config.get(name):
            method = quantization.get("quant_method") if isinstance(quantization, dict) else None
            raise InvalidValue(
                f"the checkpoint is quantized ({name}: {method or quantization}), which is not "
                "supported. Use the model's bf16, f16 or f32 original."
            )
