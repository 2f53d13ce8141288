"""Reading weights from safetensors files."""

import re
from pathlib import Path

from reprise.backends.weights import DenseWeight, Floats, Weight
from reprise.errors import ModelError
from reprise.files import read_json
from reprise.models.huggingface.formats import StoredMatrix, codes_names
from reprise.models.huggingface.quantization import Quantization
from reprise.models.huggingface.tensors import FLOATS, Tensor, Tensors, read_header

# Old checkpoints store the rotary frequencies, which follow from the config. The rest say how to
# round activations, keys and values. The weights do not depend on that, and we have our own way.
_UNUSED = re.compile(
    r"\.inv_freq$|[._]activation_scale$|\.input_scale_ub$|_proj\.[kv]_bias$"
    r"|(\.|_proj_)(input|output|q|k|v|kv|prob)_(scale|global_scale|zero_point)$"
)
# These change a layer's inputs before the product, so the weights are wrong without them.
_INPUT_CHANGES = re.compile(r"pre_quant_scale$|smooth_scale$|\.act\.scales$|hadamard|transform\.")
# Where a model with a vision tower has its text model, before transformers 4.52 and since.
_TEXT_PART = re.compile(r"^(language_model\.)|^model\.(?:language|text)_model\.")
_TOWER_PREFIX = re.compile(r"^(model\.)?(vision_tower\.(?=vision_model\.))?")


def shard_paths(whole: Path) -> list[Path]:
    """That file or, if it has an index, its shards, whether or not they are there yet."""
    if not (index := whole.with_name(f"{whole.name}.index.json")).exists():
        return [whole]
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ModelError(f"{index} has no weight_map. Download the model again.")
    return [whole.parent / name for name in sorted(set(map(str, weight_map.values())))]


def text_tensors(files: list[Path]) -> dict[str, Tensor]:
    tensors = _tensors(files)
    if "embed_tokens.weight" in tensors:  # A model that was saved without its head.
        return {f"model.{name}": tensor for name, tensor in tensors.items()}
    if not any(map(_TEXT_PART.match, tensors)):
        return {name: own for name, own in tensors.items() if not name.startswith("visual.")}
    return {
        text_name(name): tensor
        for name, tensor in tensors.items()
        if _TEXT_PART.match(name) or name.startswith("lm_head.")
    }


def text_name(name: str) -> str:
    """As a model without a vision tower would have it."""
    return _TEXT_PART.sub(lambda match: "" if match[1] else "model.", name)


def tower_tensors(files: list[Path]) -> dict[str, Tensor]:
    """Releases of transformers have put SigLIP in three places."""
    tensors = {_TOWER_PREFIX.sub("", name): own for name, own in _tensors(files).items()}
    if "vision_tower.embeddings.patch_embedding.weight" not in tensors:
        return tensors
    return {name.replace("vision_tower.", "vision_model."): own for name, own in tensors.items()}


def _tensors(files: list[Path]) -> dict[str, Tensor]:
    return {name: tensor for path in files for name, tensor in read_header(path).items()}


class SafetensorsCheckpoint:
    """Tensors are mapped one at a time, so loading needs little more memory than the model."""

    def __init__(
        self, folder: Path, tensors: dict[str, Tensor], quantization: Quantization | None
    ) -> None:
        self._unread, self._quantization = Tensors(folder, tensors), quantization
        self.ignore("mtp.")  # A head that drafts tokens.
        if changer := next(filter(_INPUT_CHANGES.search, self._unread), None):
            raise ModelError(
                f"The checkpoint in {folder} scales or rotates a layer's inputs with {changer}, "
                "which is not supported. Use one in which that is multiplied into the weights."
            )

    def __contains__(self, name: str) -> bool:
        return any(stored in self._unread for stored in codes_names(name))

    def take(self, name: str, *shape: int) -> Weight:
        names = codes_names(name) if self._quantization else ()
        tensor = self._unread.take(next((n for n in names if n in self._unread), name))
        if self._quantization and tensor.dtype not in FLOATS and len(shape) > 1:
            return StoredMatrix(name, shape, tensor, self._unread, self._quantization).read()
        data = tensor.of_type(*FLOATS).of_shape(*shape).read()
        return DenseWeight(FLOATS[tensor.dtype], data.reshape(-1, shape[-1] if shape else 1))

    def take_floats(self, name: str, *shape: int) -> Floats:
        return self.take(name, *shape).floats().reshape(shape)

    def ignore(self, *prefixes: str) -> None:
        for name in [name for name in self._unread if name.startswith(prefixes)]:
            del self._unread[name]

    def require_all_taken(self) -> None:
        if left := sorted(name for name, tensor in self._unread.items() if self._matters(tensor)):
            raise ModelError(
                f"The checkpoint in {self._unread.folder} holds tensors that its config.json does "
                f"not account for, such as {left[0]}. This variant of the model is not supported."
            )

    def _matters(self, tensor: Tensor) -> bool:
        if self._quantization and tensor.name.endswith(".bias"):
            return bool(tensor.read().any())  # AutoGPTQ gives zeros to a layer that has none.
        return not _UNUSED.search(tensor.name)
