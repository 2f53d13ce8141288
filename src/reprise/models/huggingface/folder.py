"""A folder in the transformers format, as a `ModelSource`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from reprise.errors import ModelError, blaming_model
from reprise.files import Json, read_json, read_json_of
from reprise.models.families import ENCODERS, read_spec
from reprise.models.huggingface.checkpoint import (
    SafetensorsCheckpoint,
    shard_paths,
    text_tensors,
    tower_tensors,
)
from reprise.models.huggingface.quantization import (
    Quantization,
    read_quantization,
    with_quantization,
)
from reprise.models.huggingface.tokenizer import VOCABULARIES, find_vocabulary, read_tokenizer
from reprise.models.overrides import overridden
from reprise.models.size import count_expert_weights, count_weights
from reprise.models.spec import ModelSpec
from reprise.text.tokenizing.tokenizer import Tokenizer

ADAPTER = "adapter_config.json"
PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"


@dataclass(frozen=True)
class ModelFolder:
    CONFIG = "config.json"
    WEIGHTS = "model.safetensors"

    path: Path
    name: str
    prefers_tekken: bool = False
    download: Callable[[], object] | None = None  # Fetches the weights into the folder.
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def config(self) -> dict[str, Any]:
        config = self._stored_config()
        return config and overridden(with_quantization(config, self.path), self.overrides)

    def with_overrides(self, overrides: Mapping[str, Any]) -> Self:
        return replace(self, overrides=overrides)

    def spec(self) -> ModelSpec:
        return self._read_config()[0]

    def generation_config(self) -> dict[str, Any]:
        return read_json(self.path / "generation_config.json", optional=True)

    def side_file(self, name: str, kind: type[Json]) -> Json:
        return read_json_of(kind, path) if (path := self.path / name).exists() else kind()

    def tokenizer(self, chat_template: str | None = None) -> Tokenizer:
        return read_tokenizer(self.path, chat_template, self.prefers_tekken)

    def has_tokenizer(self) -> bool:
        return any(any(self.path.glob(pattern)) for pattern in ("tokenizer*", *VOCABULARIES))

    def check_tokenizer(self) -> None:
        if self.has_tokenizer():
            find_vocabulary(self.path)

    def weight_bytes(self) -> int:
        """At the least, since only the tensors tell which layers are left in 16 bits."""
        spec, quantization = self._read_config()
        if spec.quant_method == "mxfp4":  # Its experts alone, in 17 bytes for each 32.
            experts = count_expert_weights(spec)
            return 2 * (count_weights(spec) - experts) + experts * 17 // 32
        return count_weights(spec) * (quantization.fewest_bits if quantization else 16) // 8

    def alternatives(self) -> dict[str, int]:
        return {}

    def shards(self) -> list[Path]:
        return shard_paths(self.path / self.WEIGHTS)

    def is_downloaded(self) -> bool:
        return all(path.exists() for path in self.shards())

    def weight_files(self) -> list[Path]:
        if self.download and not self.is_downloaded():
            if self.config().get("model_type") not in ENCODERS:
                self.spec()  # A model that cannot run is refused before its gigabytes arrive.
            self.download()
        if not self.is_downloaded():
            self._refuse_adapter()
        return self.shards()

    def checkpoint(self) -> SafetensorsCheckpoint:
        tensors = text_tensors(self.weight_files())
        return SafetensorsCheckpoint(self.path, tensors, read_quantization(self.config()))

    def vision_config(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        if not isinstance((config := self.config()).get("vision_config"), dict):
            return None
        older, newer = (read_json(self.path / name, optional=True) for name in PROCESSOR_FILES)
        own = newer.get("image_processor")
        return config, own if isinstance(own, dict) else older

    def vision_checkpoint(self) -> SafetensorsCheckpoint:
        tensors = tower_tensors(self.weight_files())
        return SafetensorsCheckpoint(self.path, tensors, self._read_config()[1])

    def _stored_config(self) -> dict[str, Any]:
        return read_json(self.path / self.CONFIG, optional=True)

    def _refuse_adapter(self) -> None:
        if adapter := read_json(self.path / ADAPTER, optional=True):
            base = adapter.get("base_model_name_or_path") or "another model"
            raise ModelError(
                f"{self.name} is an adapter for {base}. Serve that model, with --enable-lora and "
                f"--lora-modules NAME={self.name}."
            )

    def _read_config(self) -> tuple[ModelSpec, Quantization | None]:
        if not (path := self.path / self.CONFIG).exists():
            self._refuse_adapter()
        config = self.config() or read_json(path)  # The second says why there is none.
        with blaming_model(path):
            # The architecture comes first, since no other format would help one that is unknown.
            spec, quantization = read_spec(config), read_quantization(config)
        if quantization:
            spec = replace(spec, quantization=quantization.name, quant_method=quantization.method)
        return spec, quantization
