"""An mmproj file's tensors by their names in transformers, with the converter's work undone."""

import re

import numpy as np

from reprise.backends.weights import DenseWeight, Floats, Weight, with_halves_paired
from reprise.errors import ModelError
from reprise.models.gguf.checkpoint import map_rows
from reprise.models.gguf.header import File, Header
from reprise.models.gguf.mmproj.projectors import TowerOptions, projector_type

# Modules, by patterns of their names in transformers.
_WITHIN_LAYER = {
    "layer_norm1|norm1|attention_norm|input_layernorm": "ln1",
    "layer_norm2|norm2|ffn_norm|pre_feedforward_layernorm": "ln2",
    "post_attention_layernorm": "attn_post_norm",
    "post_feedforward_layernorm": "ffn_post_norm",
    r"\w+\.([qkv]|qkv)(_proj)?": r"attn_\1",
    r"\w+\.([qk])_norm": r"attn_\1_norm",
    r"\w+\.(out_|o_)?proj": "attn_out",
    r"\w+\.(gate|up|down)_proj": r"ffn_\1",
    r"mlp\.(linear_)?fc1": "ffn_up",
    r"mlp\.(linear_)?fc2": "ffn_down",
}
_OUTSIDE_LAYERS = {
    r".*\.(patch_embedding|patch_conv|patch_embed\.proj|input_proj)": "v.patch_embd",
    r".*\.(position_embedding(_table)?|pos_embed)": "v.position_embd",
    r".*\.ln_pre": "v.pre_ln",
    r".*\.(post_layernorm|merger\.ln_q|merger\.norm)": "v.post_ln",
    r".*\.(std_bias|std_scale)": r"v.\1",
    r"connector\.modality_projection\.proj": "mm.model.fc",
    r".*\.(mm_input|embedding)_projection": "mm.input_projection",
    r".*\.mm_soft_emb_norm": "mm.soft_emb_norm",
    r".*\.merger\.(mlp\.0|linear_fc1)": "mm.0",
    r".*\.merger\.(mlp\.2|linear_fc2)": "mm.2",
    r"multi_modal_projector\.norm": "mm.input_norm",
    r"multi_modal_projector\.linear_(\d)": r"mm.\1",
    r".*\.merging_layer": "mm.patch_merger",
}
_SWAPPED = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
_PATCHES = "v.patch_embd.weight"
_ENDING = re.compile(r"(.*?)(?:\.linear)?(?:[._](weight|bias|(?:in|out)put_m(?:in|ax)))?")


class MmprojCheckpoint:
    def __init__(self, file: File, header: Header, deep_layers: list[int]) -> None:
        self._file, self._tensors, self._deep_layers = file, header.tensors, deep_layers
        self._kind, options = projector_type(header), TowerOptions(header)
        self._heads = options.count("attention.head_count")
        self._swapped = _SWAPPED if options.has_mlp_swapped else {}
        # The others are those of an audio tower, and copies of the text model's embeddings.
        self._unread = {name for name in header.tensors if name.startswith("v.blk.")}

    def __contains__(self, name: str) -> bool:
        return self._stored(name) in self._tensors

    def take(self, name: str, *shape: int) -> Weight:
        stored = self._stored(name)
        if ".attn_qkv." in stored and stored not in self._tensors:
            third = shape[0] // 3, *shape[1:]
            parts = [self._floats(stored.replace("qkv", own), third) for own in "qkv"]
            return _dense(np.concatenate(parts))
        if stored == _PATCHES and len(shape) == 5:  # There is a tensor for each of two frames.
            frame = *shape[:2], *shape[3:]
            return _dense(np.stack([self._floats(stored + own, frame) for own in ("", ".1")], 2))
        if stored == _PATCHES and self._kind == "gemma4v":  # It is stored as a convolution.
            side = self._tensors[stored].shape[-1]
            return _dense(np.moveaxis(self._floats(stored, (shape[0], 3, side, side)), 1, 3))
        weight = self._map(stored, shape)
        if self._kind == "pixtral" and re.search(r"\.attn_[qk]\.", stored):
            return with_halves_paired(weight, shape[0] // self._heads)
        return weight

    def take_floats(self, name: str, *shape: int) -> Floats:
        floats = self.take(name, *shape).floats().reshape(shape)
        return floats - 1 if name.endswith("soft_emb_norm.weight") else floats

    def ignore(self, *prefixes: str) -> None:
        self._unread -= {self._stored(at + end) for at in prefixes for end in (".weight", ".bias")}

    def require_all_taken(self) -> None:
        if self._unread:
            raise ModelError(
                f"{self._file.path} holds tensors that its metadata does not account for, such as "
                f"{min(self._unread)!r}. This variant of the tower is not supported."
            )

    def _stored(self, name: str) -> str:
        if name.endswith((".std_bias", ".std_scale")):
            return _renamed(name, _OUTSIDE_LAYERS)
        parts = _ENDING.fullmatch(name)
        assert parts
        module, ending = parts[1], parts[2] or "weight"
        if layer := re.fullmatch(r".*\.(?:layers|blocks)\.(\d+)\.(.*)", module):
            own = _renamed(layer[2], _WITHIN_LAYER)
            return f"v.blk.{layer[1]}.{self._swapped.get(own, own)}.{ending}"
        if deep := re.fullmatch(r".*\.deepstack_merger_list\.(\d+)\.(?:linear_)?(.*)", module):
            return f"v.deepstack.{self._deep_layers[int(deep[1])]}.{deep[2]}.{ending}"
        return f"{_renamed(module, _OUTSIDE_LAYERS)}.{ending}"

    def _floats(self, stored: str, shape: tuple[int, ...]) -> Floats:
        return self._map(stored, shape).floats().reshape(shape)

    def _map(self, stored: str, shape: tuple[int, ...]) -> Weight:
        if not (tensor := self._tensors.get(stored)):
            raise self._file.damaged(f"it lacks the tensor {stored}")
        if [n for n in tensor.shape if n > 1] != [n for n in shape if n > 1]:
            raise self._file.damaged(
                f"{stored} has the shape {tensor.shape}, but the metadata implies {shape}"
            )
        self._unread.discard(stored)
        return map_rows(tensor, 0, tensor.rows)


def _renamed(module: str, names: dict[str, str]) -> str:
    for pattern, stored in names.items():
        if found := re.fullmatch(pattern, module):
            return found.expand(stored)
    return module


def _dense(floats: Floats) -> Weight:
    return DenseWeight("float32", floats.reshape(len(floats), -1))
