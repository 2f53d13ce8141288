"""SigLIP, the tower of SmolVLM and of Gemma 3, which takes squares of one size."""

from collections.abc import Mapping
from typing import Any

from reprise.models.reader.encoder import EncoderReader, LayerNames
from reprise.models.spec import ModelSpec
from reprise.models.vision.family import Vision
from reprise.models.vision.tower import Connector, Tower

_NAMES = LayerNames(
    attention_norm="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.out_proj",
    mlp_norm="layer_norm2",
    up="mlp.fc1",
    down="mlp.fc2",
)
DEFAULTS: dict[str, Any] = {"intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224}
DEFAULTS |= {"hidden_act": "gelu_pytorch_tanh"}


class Siglip(Vision):
    probe = "vision_model.embeddings.patch_embedding.weight"

    def __init__(
        self, config: dict[str, Any], processor: Mapping[str, Any], text: ModelSpec
    ) -> None:
        super().__init__(config, processor, text)
        self.encoder = self.encoder_spec(centred=True, biased=True)
        self.view_size = self.tower.count("image_size", least=self.patch_size, most=4096)
        self.patches_across = self.view_size // self.patch_size

    def siglip(self, reader: EncoderReader, connector: Connector) -> Tower:
        width, size, across = self.encoder.width, self.patch_size, self.patches_across
        at = "vision_model.embeddings"
        weights = reader.floats(f"{at}.patch_embedding.weight", width, 3, size, size)
        table = reader.floats(f"{at}.position_embedding.weight", across**2, width)
        return self.new_tower(
            embedding=reader.of_floats(weights, reader.floats(f"{at}.patch_embedding.bias", width)),
            positions=lambda places, _: table[places @ (across, 1)],
            layers=reader.layers("vision_model.encoder.layers", _NAMES),
            connector=connector._replace(before=[reader.norm("vision_model.post_layernorm")]),
        )
