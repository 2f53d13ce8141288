"""A folder in Mistral's own format, of params.json and consolidated.safetensors."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from reprise.backends.weights import Weight, with_halves_paired
from reprise.errors import blaming_model
from reprise.files import read_json
from reprise.models.huggingface.checkpoint import SafetensorsCheckpoint, text_tensors
from reprise.models.huggingface.folder import ModelFolder
from reprise.models.huggingface.params import translate_params
from reprise.models.huggingface.quantization import Quantization
from reprise.models.huggingface.tensors import Tensors
from reprise.models.spec import AttentionSpec

PARAMS = "params.json"
# Each is tried in turn on a tensor's name.
_RENAMED = {
    r"^tok_embeddings\.": "model.embed_tokens.",
    r"^output\.": "lm_head.",
    r"^(layers|norm)\.": r"model.\1.",
    r"\.attention\.w([qkvo])\.": r".self_attn.\1_proj.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.feed_forward\.w1\.": ".mlp.gate_proj.",
    r"\.feed_forward\.w2\.": ".mlp.down_proj.",
    r"\.feed_forward\.w3\.": ".mlp.up_proj.",
    r"\.feed_forward\.": ".block_sparse_moe.",
    r"\.qscale_weight$": ".weight_scale",
    r"\.qscale_act$": ".input_scale",
}
_VISION = ("vision_encoder.", "vision_language_adapter.", "patch_merger.", "pre_mm_projector_norm.")


def is_consolidated(names: Collection[str]) -> bool:
    """Whether these files have a model in that format, and not in transformers' too."""
    weights = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    own = [name for name in weights if name.startswith("consolidated")]
    return PARAMS in names and bool(own) and not ("config.json" in names and weights != own)


class ConsolidatedFolder(ModelFolder):
    CONFIG = PARAMS
    WEIGHTS = "consolidated.safetensors"

    def checkpoint(self) -> SafetensorsCheckpoint:
        spec, quantization = self._read_config()
        attention = spec.layers[0].mixer
        assert isinstance(attention, AttentionSpec)
        return _Checkpoint(self.path, self.weight_files(), quantization, attention.head_dim)

    def _stored_config(self) -> dict[str, Any]:
        with blaming_model(self.path / PARAMS):
            return translate_params(read_json(self.path / PARAMS))


class _Checkpoint(SafetensorsCheckpoint):
    def __init__(
        self, folder: Path, files: list[Path], quantization: Quantization | None, head_dim: int
    ) -> None:
        super().__init__(folder, text_tensors(files), quantization)
        self.ignore(*_VISION)
        renamed = (replace(tensor, name=_renamed(name)) for name, tensor in self._unread.items())
        self._unread = Tensors(folder, {tensor.name: tensor for tensor in renamed})
        self._head_dim = head_dim

    def take(self, name: str, *shape: int) -> Weight:
        weight = super().take(name, *shape)
        if not name.endswith(("q_proj.weight", "k_proj.weight")):
            return weight
        return with_halves_paired(weight, self._head_dim)


def _renamed(name: str) -> str:
    for pattern, new in _RENAMED.items():
        name = re.sub(pattern, new, name)
    return name
