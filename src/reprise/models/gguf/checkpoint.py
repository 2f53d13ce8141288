"""A GGUF's tensors by their names in transformers, with the work of llama.cpp's converter undone.

The converter also adds 1 to the gains of the families that store them less 1. That stays, and the
spec adds none.
"""

import math
import re
from dataclasses import replace

import gguf
import numpy as np
from numpy.typing import NDArray

from reprise.backends.weights import DenseWeight, Floats, Weight, with_halves_paired
from reprise.errors import ModelError
from reprise.models.gguf.architectures import ARCHITECTURES
from reprise.models.gguf.blocks import read_weight
from reprise.models.gguf.header import Tensor
from reprise.models.gguf.rope import DIVISORS, LONG_ROPE
from reprise.models.spec import AttentionSpec, ModelSpec

_MEMBERS = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)")
# The gguf package has this name for only some of the architectures that are stored so.
_GATE_UPS = re.compile(r"model\.layers(\.\d+)\.mlp\.experts\.gate_up_proj")
# The endings of the names that the converter changes before it looks them up.
_RENAMED = {
    "dt_bias": "dt_proj.bias",
    "sinks": "sinks.weight",
    "e_score_correction_bias": "e_score_correction.bias",
    "layer_scalar": "layer_scalar.weight",
    "router.scale": "router.proj.scale",
    "router.per_expert_scale": "experts.down_proj.scale",
    "experts.gate_up_proj": "experts.gate_up_proj.weight",
    "experts.down_proj": "experts.down_proj.weight",
}
# A tensor may be stored within another: as its first rows, its last, or as many before the last.
_FUSED = {
    "attn_q": ("attn_qkv", 0),
    "attn_k": ("attn_qkv", -2),
    "attn_v": ("attn_qkv", -1),
    "attn_qkv": ("attn_qkv_gate", 0),
    "attn_gate": ("attn_qkv_gate", -1),
    "ssm_beta": ("ssm_beta_alpha", 0),
    "ssm_alpha": ("ssm_beta_alpha", -1),
}


class GgufCheckpoint:
    """Tensors are mapped one at a time, so loading needs little more memory than the model."""

    def __init__(
        self, where: str, architecture: str, tensors: dict[str, Tensor], spec: ModelSpec
    ) -> None:
        self._where, self._tensors, self._spec = where, tensors, spec
        self._names = gguf.get_tensor_name_map(_MEMBERS[architecture], len(spec.layers))
        self._architecture = ARCHITECTURES[architecture]
        # How many weights of each are yet to be taken.
        self._unread = {name: math.prod(tensor.shape) for name, tensor in tensors.items()}
        for name in (DIVISORS, *LONG_ROPE.values()):
            self._unread.pop(name, None)

    def __contains__(self, name: str) -> bool:
        return self._find(name)[0] in self._unread

    def take(self, name: str, *shape: int) -> Weight:
        weight = self._map(name, shape)
        if self._architecture.tiles_value_heads and ".linear_attn." in name:
            return self._with_heads_grouped(name, weight)
        if self._architecture.pairs_neighbours and re.search(r"\.[qk]_proj\.", name):
            return self._with_halves_paired(weight)
        return weight

    def take_floats(self, name: str, *shape: int) -> Floats:
        floats = self.take(name, *shape).floats().reshape(shape)
        if name.endswith(".A_log"):  # It is stored as -exp(A_log).
            return np.log(np.maximum(-floats, np.finfo(np.float32).tiny))
        return floats

    def ignore(self, *prefixes: str) -> None:
        for prefix in prefixes:
            for suffix in (".weight", ".bias"):
                self._unread.pop(self._find(prefix + suffix)[0], None)

    def require_all_taken(self) -> None:
        if left := sorted(name for name, count in self._unread.items() if count):
            raise ModelError(
                f"{self._where} holds tensors that its metadata does not account for, such as "
                f"{left[0]!r}. This variant of the model is not supported."
            )

    def _find(self, name: str) -> tuple[str, int | None]:
        """The name in the file and, if it is just a part of that tensor, which part."""
        expert = _EXPERT.search(name)
        name = _EXPERT.sub("", name)
        for ending, renamed in _RENAMED.items():
            if name.endswith(ending):
                name = name.removesuffix(ending) + renamed
        stored = self._names.get_name(name, (".weight", ".bias", ".scale"))
        stored = stored or _GATE_UPS.sub(r"blk\1.ffn_gate_up_exps", name)
        if expert:  # Mixtral's first files have a tensor for each.
            single = stored.replace("_exps", expert[0])
            return (single, None) if single in self._tensors else (stored, int(expert[1]))
        for own, (whole, part) in _FUSED.items():
            fused = stored.replace(f".{own}.", f".{whole}.")
            if stored not in self._tensors and fused in self._tensors:
                return fused, part
        return stored, None

    def _map(self, name: str, shape: tuple[int, ...]) -> Weight:
        """A vector comes as a column, so that its order too is one of rows."""
        stored, part = self._find(name)
        if stored not in self._unread:
            raise ModelError(f"{self._where} lacks the tensor {stored}. Download it again.")
        tensor, count = self._tensors[stored], math.prod(shape)
        total = math.prod(tensor.shape)
        first = (part or 0) * count + (total if part and part < 0 else 0)
        if part is None:  # The converter drops dimensions of size 1.
            fits = [n for n in tensor.shape if n > 1] == [n for n in shape if n > 1]
        else:
            fits = 0 <= first <= total - count and len(tensor.shape) - len(shape) in (0, 1)
        if not fits or (len(shape) > 1 and shape[-1] != tensor.shape[-1]):
            raise tensor.file.damaged(
                f"{stored} has the shape {tensor.shape}, but the metadata implies {shape}"
            )
        self._unread[stored] -= count
        if len(shape) == 1:
            floats = map_rows(tensor, 0, tensor.rows).floats()
            return DenseWeight("float32", floats.reshape(-1, 1)[first : first + count])
        return map_rows(tensor, first // shape[-1], count // shape[-1])

    def _with_halves_paired(self, weight: Weight) -> Weight:
        """In Llama's files, the dimensions that turn together are neighbours."""
        attention = self._spec.layers[0].mixer
        assert isinstance(attention, AttentionSpec)
        return with_halves_paired(weight, attention.head_dim)

    def _with_heads_grouped(self, name: str, weight: Weight) -> Weight:
        """The file has the first value head of every key head, then the second of each..."""
        delta = self._spec.cache.delta
        assert delta
        if delta.value_heads == delta.key_heads or name.endswith(".norm.weight"):
            return weight

        def stored_at(count: int) -> NDArray[np.intp]:
            tiled = np.arange(count).reshape(-1, delta.key_heads, count // delta.value_heads)
            return tiled.swapaxes(0, 1).ravel()

        if name.endswith(".out_proj.weight"):
            columns = stored_at(delta.values)
            if isinstance(weight, DenseWeight):
                return replace(weight, data=weight.data[:, columns])
            return replace(weight, order=np.argsort(columns).astype(np.int32))
        # Queries and keys come first, in the two that have them.
        rows = weight.shape[0]
        start = rows - delta.values if rows == delta.channels else 0
        return weight.rows(np.concatenate([np.arange(start), start + stored_at(rows - start)]))


def map_rows(tensor: Tensor, first: int, count: int) -> Weight:
    start = tensor.start + first * tensor.row_bytes
    try:
        data = np.memmap(tensor.file.path, np.uint8, "r", start, (count, tensor.row_bytes))
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {tensor.file.path}: {error}. Start again.") from error
    return read_weight(tensor.kind, np.asarray(data))
