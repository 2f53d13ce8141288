"""Gemma 3, which squeezes a picture into a square, and Gemma 4, which keeps its shape."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from reprise.backends.base import Floats, Norm
from reprise.errors import InvalidValue
from reprise.models.encoder import Normalize
from reprise.models.families.config import Config
from reprise.models.reader.encoder import EncoderReader, LayerNames
from reprise.models.spec import FeedSpec, ModelSpec
from reprise.models.vision.family import Pieces, Size, Vision, by_axis
from reprise.models.vision.siglip import DEFAULTS, Siglip
from reprise.models.vision.tower import Connector, Tower, averaged
from reprise.text.chat.pictures import PictureTags

_NAMES = LayerNames(
    attention_norm="input_layernorm",
    qkv=tuple(f"self_attn.{name}_proj.linear" for name in "qkv"),
    head_norms=("self_attn.q_norm", "self_attn.k_norm"),
    output="self_attn.o_proj.linear",
    attention_post_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    gate="mlp.gate_proj.linear",
    up="mlp.up_proj.linear",
    down="mlp.down_proj.linear",
    mlp_post_norm="post_feedforward_layernorm",
)


class Gemma3(Siglip):
    tags, margin = PictureTags("<start_of_image>"), "\n\n"
    tower_defaults = DEFAULTS | {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
    processor_defaults: ClassVar = {"resample": Image.Resampling.BILINEAR}
    feed = FeedSpec(two_way="all")

    def __init__(
        self, config: dict[str, Any], processor: Mapping[str, Any], text: ModelSpec
    ) -> None:
        super().__init__({"image_token_index": 262144} | config, processor, text)
        self.most_uncut = self.config.count("mm_tokens_per_image", 256)
        self.merge_size = self.patches_across // math.isqrt(self.most_uncut)
        if self.most_uncut * self.merge_size**2 != self.patches_across**2:
            raise InvalidValue("mm_tokens_per_image must divide the patches into squares.")
        if self.options.flag("do_pan_and_scan"):
            raise InvalidValue("do_pan_and_scan is not supported.")

    def pieces(self, size: Size) -> Pieces:
        return "<start_of_image>", self.most_uncut, "<end_of_image>"

    def views(self, image: Image.Image) -> list[Image.Image]:
        return [self.resized(image, (self.view_size, self.view_size))]

    def read_tower(self, reader: EncoderReader) -> Tower:
        at, width = "multi_modal_projector", self.encoder.width
        norm = Norm(1 + reader.floats(f"{at}.mm_soft_emb_norm.weight", width), self.encoder.epsilon)
        weights = reader.floats(f"{at}.mm_input_projection_weight", width, self.text.hidden_size)
        after = Normalize(norm), reader.of_floats(weights.T)
        return self.siglip(reader, Connector([], averaged, after))


class Gemma4(Vision):
    tags = PictureTags("<|image|>")
    probe = "vision_tower.patch_embedder.input_proj.weight"
    tower_defaults: ClassVar = {"hidden_size": 768, "intermediate_size": 3072, "patch_size": 16} | {
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "head_dim": 64,
        "hidden_activation": "gelu_pytorch_tanh",
    }
    processor_defaults: ClassVar = {"max_soft_tokens": 280}

    def __init__(
        self, config: dict[str, Any], processor: Mapping[str, Any], text: ModelSpec
    ) -> None:
        super().__init__({"image_token_id": 258880} | config, processor, text)
        clamped = self.tower.flag("use_clipped_linears")
        encoder = self.encoder_spec(centred=False, biased=False, clamped=clamped)
        self.encoder = replace(encoder, scale=math.sqrt(encoder.head_dim))
        self.merge_size = self.tower.count("pooling_kernel_size", 3, most=16)
        self._positions = self.tower.count("position_embedding_size", 10240)
        self._most = self.options.count("max_soft_tokens", most=self._positions // self.merge_size)
        # The tower itself takes its pixels from -1 to 1, whatever the processor says.
        self.mean = self.deviation = np.full(3, 0.5, np.float32)
        options = Config("", self.text_options)
        self.feed = FeedSpec(token=options.count("pad_token_id", 0, 0, text.vocab_size - 1))
        if options.get("use_bidirectional_attention") == "vision":
            self.feed, self.most_uncut = replace(self.feed, two_way="sliding"), self._most

    def pieces(self, size: Size) -> Pieces:
        return "<|image>", math.prod(self._features(size)), "<image|>"

    def views(self, image: Image.Image) -> list[Image.Image]:
        (across, down), side = self._features(image.size), self.merge_size * self.patch_size
        return [self.resized(image, (across * side, down * side))]

    def read_tower(self, reader: EncoderReader) -> Tower:
        at, width, size = "vision_tower", self.encoder.width, self.patch_size
        weights = reader.floats(f"{at}.patch_embedder.input_proj.weight", width, 3 * size**2)
        name = f"{at}.patch_embedder.position_embedding_table"
        by_column, by_row = reader.floats(name, 2, self._positions, width)
        bias, scale = np.zeros(width, np.float32), np.ones(width, np.float32)
        if self.tower.flag("standardize"):
            bias, scale = (reader.floats(f"{at}.std_{own}", width) for own in ("bias", "scale"))

        def merge(groups: Floats) -> Floats:
            return (averaged(groups) * np.float32(math.sqrt(width)) - bias) * scale

        norm = Normalize(Norm(np.ones(width, np.float32), self.encoder.epsilon))
        name, hidden = "embed_vision.embedding_projection", self.text.hidden_size
        # A head's halves turn apart: the first with the column, the second with the row.
        order = np.arange(self.encoder.head_dim).reshape(2, 2, -1)[::-1].swapaxes(0, 1).ravel()
        frequencies = self.frequencies(100)[::2]
        return self.new_tower(
            embedding=reader.of_floats(weights.reshape(width, -1, 3).swapaxes(1, 2)),
            positions=lambda places, _: by_column[places[:, 1]] + by_row[places[:, 0]],
            frequencies=by_axis(frequencies, frequencies),
            layers=reader.layers(f"{at}.encoder.layers", _NAMES, order),
            connector=Connector(
                [], merge, [norm, reader.linear(name, hidden, width, biased=False)]
            ),
        )

    def _features(self, size: Size) -> Size:
        """Across and down: as many as it may have, in the picture's proportions."""
        (width, height), side = size, self.merge_size * self.patch_size
        factor = math.sqrt(self._most * side**2 / (width * height))
        across, down = (math.floor(factor * own / side) for own in size)
        if across and down:
            return across, down
        strip = min(max(size) // min(size), self._most)
        return (strip, 1) if width > height else (1, strip)
