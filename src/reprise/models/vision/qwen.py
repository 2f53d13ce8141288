"""Qwen2.5-VL, Qwen3-VL and Qwen3.5, whose decoders place a picture's features on three axes."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from reprise.backends.base import Floats
from reprise.errors import InvalidValue
from reprise.models.encoder import Gelu, Operation
from reprise.models.reader.encoder import EncoderReader, LayerNames
from reprise.models.spec import FeedSpec, ModelSpec
from reprise.models.vision.family import CLIP_COLOURS, Pieces, Size, Vision, by_axis
from reprise.models.vision.tower import Connector, Grid, Places, Tower, side_by_side
from reprise.text.chat.pictures import PictureTags

_ATTENTION = "norm1", ("attn.qkv",), "attn.proj", "norm2"
_DEFAULTS = {"num_heads": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}


class _Qwen(Vision):
    tags = PictureTags("<|image_pad|>", "<|vision_start|>", "<|vision_end|>")
    probe = "visual.patch_embed.proj.weight"

    def __init__(
        self, config: dict[str, Any], processor: Mapping[str, Any], text: ModelSpec
    ) -> None:
        super().__init__(config, processor, text)
        self.merge_size = self.tower.count("spatial_merge_size", most=16)
        self._fewest, self._most = (
            self.options.count(name) if name in self.options else self.side("size", edge)
            for name, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"))
        )
        self._pairs = len(text.attentions[0].rotation.frequencies)

    def pieces(self, size: Size) -> Pieces:
        return [math.prod(self.grid(size))]

    def views(self, image: Image.Image) -> list[Image.Image]:
        (down, across), side = self.grid(image.size), self.merge_size * self.patch_size
        return [self.resized(image, (across * side, down * side))]

    def grid(self, size: Size) -> Grid:
        side, area = self.merge_size * self.patch_size, math.prod(size)
        across, down = (round(own / side) for own in size)
        if across * down * side**2 > self._most:
            factor = math.sqrt(area / self._most)
            across, down = (max(1, math.floor(own / factor / side)) for own in size)
        elif across * down * side**2 < self._fewest:
            factor = math.sqrt(self._fewest / area)
            across, down = (math.ceil(own * factor / side) for own in size)
        return down, across

    def sections(self, *usual: int) -> list[int]:
        """How many frequencies follow time, height and width."""
        options = self.text_options
        given = options.get("rope_scaling") or options.get("rope_parameters") or {}
        sections = given.get("mrope_section") or list(usual)
        if not isinstance(sections, list) or list(map(type, sections)) != [int] * 3:
            raise InvalidValue("mrope_section must be three integers.")
        return sections

    def qwen(self, reader: EncoderReader, biased: bool, **parts: Any) -> Tower:
        at, width, size = "visual.patch_embed.proj", self.encoder.width, self.patch_size
        frames = self.tower.count("temporal_patch_size")  # A picture is the same in each.
        weights = reader.floats(f"{at}.weight", width, 3, frames, size, size).sum(2)
        bias = reader.floats(f"{at}.bias", width) if biased else None
        frequencies = self.frequencies(10000)[::2]
        turning = by_axis(frequencies, frequencies)
        return self.new_tower(
            embedding=reader.of_floats(weights, bias), frequencies=turning, **parts
        )

    def merger(self, reader: EncoderReader, first: str, second: str) -> list[Operation]:
        merged = self.encoder.width * self.merge_size**2
        inner = reader.linear(first, merged, merged, biased=True)
        return [inner, Gelu(exact=True), reader.linear(second, self.text.hidden_size, merged, True)]


class Qwen25(_Qwen):
    tower_defaults = _DEFAULTS | {"depth": 32, "patch_size": 14, "hidden_act": "silu"}
    processor_defaults = CLIP_COLOURS | {"size": {"shortest_edge": 3136, "longest_edge": 1003520}}

    def __init__(
        self, config: dict[str, Any], processor: Mapping[str, Any], text: ModelSpec
    ) -> None:
        super().__init__({"image_token_id": 151655} | config, processor, text)
        self.encoder = self.encoder_spec("depth", "num_heads", centred=False, biased=True)
        if sum(sections := self.sections(16, 24, 24)) != self._pairs:
            raise InvalidValue("mrope_section must add up to half of head_dim.")
        self.feed = FeedSpec(axes=tuple(np.repeat(range(3), sections).tolist()))

    def read_tower(self, reader: EncoderReader) -> Tower:
        names = LayerNames(*_ATTENTION, "mlp.up_proj", "mlp.down_proj", "mlp.gate_proj")
        whole = self.tower.get("fullatt_block_indexes", (7, 15, 23, 31))
        after = self.merger(reader, "visual.merger.mlp.0", "visual.merger.mlp.2")
        return self.qwen(
            reader,
            biased=False,
            layers=reader.layers("visual.blocks", names),
            window=self.tower.count("window_size", 112) // self.merge_size // self.patch_size,
            windowed_layers=frozenset(range(self.encoder.layers)).difference(whole),
            connector=Connector([reader.norm("visual.merger.ln_q")], side_by_side, after),
        )


class Qwen3(_Qwen):
    tower_defaults = _DEFAULTS | {"depth": 27, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh"}
    processor_defaults: ClassVar = {"size": {"shortest_edge": 65536, "longest_edge": 16777216}}

    def __init__(
        self, config: dict[str, Any], processor: Mapping[str, Any], text: ModelSpec
    ) -> None:
        is_deep = config["model_type"] == "qwen3_vl"  # The others are Qwen3.5.
        super().__init__(
            {"image_token_id": 151655 if is_deep else 248056} | config, processor, text
        )
        self.encoder = self.encoder_spec("depth", "num_heads", centred=True, biased=True)
        listed = self.tower.get("deepstack_visual_indexes", (8, 16, 24)) if is_deep else ()
        self._deep = [layer for layer in range(self.encoder.layers) if layer in listed]
        sections = self.sections(*(24, 20, 20) if is_deep else (11, 11, 10))
        # The axes take turns, until height and width have had their share.
        axes = (pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(self._pairs))
        self.feed = FeedSpec(deep_layers=len(self._deep), axes=tuple(axes))

    def read_tower(self, reader: EncoderReader) -> Tower:
        width, across = (
            self.encoder.width,
            math.isqrt(self.tower.count("num_position_embeddings", 2304)),
        )
        table = reader.floats("visual.pos_embed.weight", across**2, width).reshape(
            across, across, -1
        )

        def merger(at: str) -> list[Operation]:
            return self.merger(reader, f"{at}.linear_fc1", f"{at}.linear_fc2")

        def deep(at: str) -> Connector:
            norm = reader.norm(f"{at}.norm", width * self.merge_size**2)
            return Connector([], side_by_side, [norm, *merger(at)])

        at = "visual.deepstack_merger_list"
        return self.qwen(
            reader,
            biased=True,
            positions=lambda places, grid: _interpolated(table, places, grid),
            layers=reader.layers(
                "visual.blocks", LayerNames(*_ATTENTION, "mlp.linear_fc1", "mlp.linear_fc2")
            ),
            connector=Connector(
                [reader.norm("visual.merger.norm")], side_by_side, merger("visual.merger")
            ),
            deep_connectors={layer: deep(f"{at}.{nth}") for nth, layer in enumerate(self._deep)},
        )


def _interpolated(table: Floats, places: Places, grid: Grid) -> Floats:
    """The square table is stretched so that its corners are the grid's."""
    last = len(table) - 1
    exact = places * last / np.maximum(np.subtract(grid, 1), 1)
    (top, left), (down, right) = exact.astype(int).T, (exact % 1).astype(np.float32).T[:, :, None]
    bottom, beside = np.minimum(top + 1, last), np.minimum(left + 1, last)
    upper, lower = (
        table[row, left] * (1 - right) + table[row, beside] * right for row in (top, bottom)
    )
    values: Floats = upper * (1 - down) + lower * down
    return values
