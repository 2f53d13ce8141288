"""Mistral 3, whose tower is Pixtral's. A token ends each row of a picture's features."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from PIL import Image

from reprise.backends.base import Norm
from reprise.models.encoder import Gelu, Normalize
from reprise.models.reader.encoder import EncoderReader, LayerNames
from reprise.models.spec import ModelSpec
from reprise.models.vision.family import CLIP_COLOURS, Pieces, Size, Vision, by_axis
from reprise.models.vision.tower import Connector, Tower, side_by_side
from reprise.text.chat.pictures import PictureTags
from reprise.validation import require_choice

_NAMES = LayerNames(
    attention_norm="attention_norm",
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    output="attention.o_proj",
    mlp_norm="ffn_norm",
    gate="feed_forward.gate_proj",
    up="feed_forward.up_proj",
    down="feed_forward.down_proj",
)


class Mistral3(Vision):
    tags = PictureTags("[IMG]")
    probe = "vision_tower.patch_conv.weight"
    tower_defaults: ClassVar = {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "patch_size": 16,
    } | {
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "hidden_act": "gelu",
        "rms_norm_eps": 1e-5,
    }
    processor_defaults = CLIP_COLOURS | {"size": {"longest_edge": 1540}}

    def __init__(
        self, config: dict[str, Any], processor: Mapping[str, Any], text: ModelSpec
    ) -> None:
        super().__init__({"image_token_index": 10} | config, processor, text)
        for name, usual in ("projector_hidden_act", "gelu"), ("vision_feature_layer", -1):
            require_choice(name, str(config.get(name, usual)), [str(usual)])
        self.encoder = self.encoder_spec(centred=False, biased=False)
        self.merge_size = self.config.count("spatial_merge_size", 2, most=16)
        self._longest = self.side("size", "longest_edge")

    def pieces(self, size: Size) -> Pieces:
        across, down = self._features(size)
        return [*(across, "[IMG_BREAK]") * (down - 1), across, "[IMG_END]"]

    def views(self, image: Image.Image) -> list[Image.Image]:
        (across, down), side = self._features(image.size), self.merge_size * self.patch_size
        return [self.resized(image, (across * side, down * side))]

    def read_tower(self, reader: EncoderReader) -> Tower:
        width, size, hidden = self.encoder.width, self.patch_size, self.text.hidden_size
        at, biased = "multi_modal_projector", self.config.flag("multimodal_projector_bias")
        norm = Norm(reader.floats(f"{at}.norm.weight", width), self.text.norm_epsilon)
        merged = width * self.merge_size**2
        merging = reader.floats(f"{at}.patch_merger.merging_layer.weight", width, merged)
        after = (
            reader.of_floats(merging.reshape(width, width, -1).swapaxes(1, 2)),  # It is by channel.
            reader.linear(f"{at}.linear_1", hidden, width, biased),
            Gelu(exact=True),
            reader.linear(f"{at}.linear_2", hidden, hidden, biased),
        )
        frequencies = self.frequencies(10000)
        return self.new_tower(
            embedding=reader.of_floats(reader.floats(self.probe, width, 3, size, size)),
            stem=[reader.norm("vision_tower.ln_pre")],
            frequencies=by_axis(frequencies[::2], frequencies[1::2]),
            layers=reader.layers("vision_tower.transformer.layers", _NAMES),
            connector=Connector([Normalize(norm)], side_by_side, after),
        )

    def _features(self, size: Size) -> Size:
        """Across and down."""
        ratio, side = max(1, max(size) / self._longest), self.merge_size * self.patch_size
        across, down = (max(1, -(-math.floor(own / ratio) // side)) for own in size)
        return across, down
