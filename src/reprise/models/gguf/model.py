"""A GGUF file, or the numbered parts of one, as a `ModelSource`."""

import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import truediv
from pathlib import Path
from typing import Any, Self

from reprise.errors import InvalidValue, ModelError, blaming_model
from reprise.files import Json
from reprise.models.families import read_spec
from reprise.models.gguf.architectures import ARCHITECTURES
from reprise.models.gguf.blocks import DENSE, QUANTIZED
from reprise.models.gguf.checkpoint import GgufCheckpoint
from reprise.models.gguf.config import read_config
from reprise.models.gguf.header import File, Header, Tensor, read_header, unsupported_type
from reprise.models.gguf.mmproj.checkpoint import MmprojCheckpoint
from reprise.models.gguf.mmproj.file import Mmproj, choose_mmproj
from reprise.models.gguf.mmproj.finding import MmprojFinder
from reprise.models.gguf.mmproj.projectors import TextModel
from reprise.models.gguf.options import Options
from reprise.models.gguf.rope import DIVISORS
from reprise.models.gguf.tokenizer import Vocabulary
from reprise.models.overrides import overridden
from reprise.models.size import count_weights
from reprise.models.spec import AttentionSpec, LayerSpec, ModelSpec
from reprise.text.tokenizing.tokenizer import Tokenizer

log = logging.getLogger(__name__)
_WIDENED_BITS = 4.6  # The kernels have no codes of fewer than 4 bits, and scales come on top.
_SAMPLING = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


@dataclass(frozen=True)
class GgufModel:
    name: str
    files: Sequence[File]
    mmproj_finder: MmprojFinder
    download: Callable[[], object] | None = None  # Fetches the files to their paths.
    siblings: Mapping[str, int] = field(default_factory=dict)  # Other quantizations' file sizes.
    overrides: Mapping[str, Any] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        return self.files[0].path

    def config(self) -> dict[str, Any]:
        with blaming_model(self.path):
            try:
                return overridden(dict(self._config), self.overrides)
            except InvalidValue:
                self._require_architecture()  # That is the likelier cause.
                raise

    def with_overrides(self, overrides: Mapping[str, Any]) -> Self:
        return replace(self, overrides=overrides)

    def spec(self) -> ModelSpec:
        with blaming_model(self.path):
            self._require_support()
            spec = read_spec(self.config())
            layers = tuple(self._with_rope_divided(spec.layers))
        if count_weights(spec) > self._weight_count:  # Before anything is allocated by its sizes.
            raise self.files[0].damaged("it has fewer weights than its metadata implies")
        kinds = sorted({tensor.kind.name for tensor in self._tensors.values()} - DENSE.keys())
        formats = "+".join(kinds) or None
        if names := ARCHITECTURES[self._architecture].names:
            spec = replace(spec, names=names, newer_names=None)
        return replace(
            spec, layers=layers, gain_offset=0, quantization=formats, quant_method="gguf"
        )

    def generation_config(self) -> dict[str, Any]:
        get = self._header.metadata.get
        sampling = {name: get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
        ends, suppressed = self._vocabulary.end_tokens, self._vocabulary.suppressed_tokens
        return sampling | {"eos_token_id": ends, "suppress_tokens": suppressed}

    def side_file(self, name: str, kind: type[Json]) -> Json:
        return kind()

    def tokenizer(self, chat_template: str | None = None) -> Tokenizer:
        return self._vocabulary.tokenizer(chat_template)

    def has_tokenizer(self) -> bool:
        return bool(self._vocabulary)

    def check_tokenizer(self) -> None:
        if self._vocabulary:
            self._vocabulary.require_support()

    def weight_bytes(self) -> int:
        return sum(map(_loaded_bytes, self._tensors.values()))

    def alternatives(self) -> dict[str, int]:
        least = int(self._weight_count * _WIDENED_BITS / 8)
        return {name: max(size, least) for name, size in self.siblings.items()}

    def is_downloaded(self) -> bool:
        return all(file.path.exists() for file in self.files)

    def weight_files(self) -> list[Path]:
        if self.download and not self.is_downloaded():
            self.spec()  # A model that cannot run is refused before its gigabytes arrive.
            self.download()
        return [file.path for file in self.files]

    def vision_config(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        if not (mmproj := self._mmproj):
            return None
        model, processor = mmproj.config
        return overridden(model, self.overrides), processor | mmproj.identity()

    def vision_checkpoint(self) -> MmprojCheckpoint:
        assert self._mmproj
        return self._mmproj.checkpoint()

    def checkpoint(self) -> GgufCheckpoint:
        self.weight_files()
        if rare := sorted({t.kind.name for t in self._tensors.values() if _is_widened(t)}):
            log.warning(
                "%s widened to about %.1f bits, so the weights take %.2f GiB, though the file has "
                "%.2f. A Q4_K_M file needs little more, and is more exact.",
                ", ".join(rare) + (" are" if rare[1:] else " is"),
                _WIDENED_BITS,
                self.weight_bytes() / 2**30,
                sum(file.size for file in self.files) / 2**30,
            )
        return GgufCheckpoint(str(self.path), self._architecture, self._tensors, self.spec())

    @cached_property
    def _header(self) -> Header:
        """The first part has the metadata, and each has some of the tensors."""
        first, *rest = headers = list(map(read_header, self.files))
        kind = str(first.metadata.get("general.type", "model"))
        if kind != "model" or str(first.metadata.get("general.architecture")) == "clip":
            raise ModelError(
                f"{self.path} is not a language model, but a file that goes with one, such as an "
                "adapter, a vision tower or an importance matrix. Give the model's own file."
            )
        for number, (file, header) in enumerate(zip(self.files, headers, strict=True)):
            own = header.metadata.get("split.no", 0), header.metadata.get("split.count", 1)
            # A file that was merged from its parts has a count of 0.
            if str(own) not in (str((number, len(headers))), "(0, 0)"):
                raise ModelError(
                    f"{file.path} is one part of a split model, but not the one that its name "
                    "says. The parts' names must end as in -00001-of-00003.gguf."
                )
        for header in rest:
            first.tensors.update(header.tensors)
        return first

    @cached_property
    def _config(self) -> dict[str, Any]:
        return read_config(self._header)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.files[0], self._header.metadata)

    @cached_property
    def _mmproj(self) -> Mmproj | None:
        with blaming_model(self.path):
            tags, padding = self._vocabulary.tags, self._vocabulary.padding_token
            text = TextModel(Options(self._header), self._config, tags, padding)
        return choose_mmproj(self.mmproj_finder, text)

    @property
    def _architecture(self) -> str:
        return str(self._header.metadata.get("general.architecture"))

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        """All but those of a head that drafts tokens, whose blocks follow the model's own."""
        layers, drafting = self.config()["num_hidden_layers"], "nextn_predict_layers"
        if not self._header.metadata.get(f"{self._architecture}.{drafting}"):
            return self._header.tensors
        return {
            name: tensor
            for name, tensor in self._header.tensors.items()
            if not (block := re.match(r"blk\.(\d{1,4})\.", name)) or int(block[1]) < layers
        }

    @property
    def _weight_count(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self._tensors.values())

    def _require_architecture(self) -> None:
        if self._architecture not in ARCHITECTURES:
            raise InvalidValue(
                f"the architecture {self._architecture!r:.40} is not supported. Use a model of one "
                f"of these: {', '.join(ARCHITECTURES)}."
            )

    def _require_support(self) -> None:
        self._require_architecture()
        if any("hadamard" in key for key in self._header.metadata):
            raise InvalidValue("weights that were rotated are not supported. Use another file.")
        if "token_embd.weight" not in self._tensors:
            raise InvalidValue("it has no embedding. Use a file that holds the model's weights.")
        for name, tensor in self._tensors.items():
            if tensor.kind.name not in DENSE and tensor.kind.name not in QUANTIZED:
                raise unsupported_type(tensor.file, name, tensor.kind.name)
            if re.search(r"\.(attn_[qkv]|attn_output|ffn_(gate|up|gate_up))(_exps)?\.scale$", name):
                raise InvalidValue(
                    f"{name} is a second scale, as some NVFP4 files have, and that is not "
                    "supported. Use another quantization."
                )

    def _with_rope_divided(self, layers: Sequence[LayerSpec]) -> Iterator[LayerSpec]:
        """A file may have a divisor for each frequency of the layers that have no window."""
        for layer in layers:
            mixer, divisors = layer.mixer, self._rope_divisors
            if divisors and isinstance(mixer, AttentionSpec) and not mixer.window:
                if len(divisors) != len(mixer.rotation.frequencies):
                    raise InvalidValue(f"{DIVISORS} is damaged. Download the file again.")
                frequencies = tuple(map(truediv, mixer.rotation.frequencies, divisors))
                rotation = replace(mixer.rotation, frequencies=frequencies)
                layer = replace(layer, mixer=replace(mixer, rotation=rotation))
            yield layer

    @cached_property
    def _rope_divisors(self) -> list[float] | None:
        return Options(self._header).divisors(DIVISORS)


def _is_widened(tensor: Tensor) -> bool:
    return 8 * tensor.row_bytes < 4 * tensor.shape[-1]


def _loaded_bytes(tensor: Tensor) -> int:
    if _is_widened(tensor):
        return int(math.prod(tensor.shape) * _WIDENED_BITS / 8)
    return tensor.stop - tensor.start
