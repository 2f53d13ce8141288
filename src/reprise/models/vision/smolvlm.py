"""SmolVLM and Idefics3: a picture is cut into tiles, which are followed by a small copy of it."""

from collections.abc import Mapping
from itertools import product
from typing import Any, ClassVar

from PIL import Image

from reprise.errors import InvalidValue
from reprise.models.reader.encoder import EncoderReader
from reprise.models.spec import ModelSpec
from reprise.models.vision.family import Pieces, Size
from reprise.models.vision.siglip import DEFAULTS, Siglip
from reprise.models.vision.tower import Connector, Tower, side_by_side
from reprise.text.chat.pictures import PictureTags

_AROUND = "<fake_token_around_image>"
_MOST_PIXELS_ACROSS = 4096


class SmolVlm(Siglip):
    tags = PictureTags("<image>")
    tower_defaults = DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
    processor_defaults: ClassVar = {
        "resample": Image.Resampling.LANCZOS,
        "do_image_splitting": True,
    }

    def __init__(
        self, config: dict[str, Any], processor: Mapping[str, Any], text: ModelSpec
    ) -> None:
        super().__init__(config, processor, text)
        self.merge_size = self.config.count("scale_factor", 2)
        if self.patches_across % self.merge_size:
            raise InvalidValue("scale_factor must divide the patches across a tile.")
        longest = (
            self.side("size", "longest_edge") if "size" in self.options else 4 * self.view_size
        )
        self._longest = min(longest, _MOST_PIXELS_ACROSS)

    def pieces(self, size: Size) -> Pieces:
        across, down = self._tiles(self._enlarged(size))
        features = (self.patches_across // self.merge_size) ** 2
        pieces: list[str | int] = []
        if across * down > 1:
            for row in range(1, down + 1):
                for column in range(1, across + 1):
                    pieces += f"{_AROUND}<row_{row}_col_{column}>", features
                pieces.append("\n\n" if row == down else "\n")
        return [*pieces, f"{_AROUND}<global-img>", features, _AROUND]

    def views(self, image: Image.Image) -> list[Image.Image]:
        image, side = self.resized(image, self._enlarged(image.size)), self.view_size
        across, down = self._tiles(image.size)
        image = self.resized(image, (across * side, down * side))
        corners = product(range(0, down * side, side), range(0, across * side, side))
        tiles = [image.crop((x, y, x + side, y + side)) for y, x in corners]
        return [*tiles, self.resized(image, (side, side))] if len(tiles) > 1 else tiles

    def read_tower(self, reader: EncoderReader) -> Tower:
        name, inputs = "connector.modality_projection.proj", self.encoder.width * self.merge_size**2
        projection = reader.linear(name, self.text.hidden_size, inputs, biased=False)
        return self.siglip(reader, Connector([], side_by_side, [projection]))

    def _enlarged(self, size: Size) -> Size:
        shorter = _shorter_side(size, self._longest)
        shorter = max(1, shorter + shorter % 2)
        return (self._longest, shorter) if size[0] >= size[1] else (shorter, self._longest)

    def _tiles(self, size: Size) -> Size:
        """How many there are across and down."""
        if not self.options.flag("do_image_splitting"):
            return 1, 1
        most = -(-max(size) // self.view_size)
        fewest = max(1, -(-_shorter_side(size, most * self.view_size) // self.view_size))
        return (most, fewest) if size[0] >= size[1] else (fewest, most)


def _shorter_side(size: Size, longer: int) -> int:
    """It is rounded as transformers rounds it, since a pixel more may make another row of tiles."""
    ratio = size[0] / size[1]
    return int(longer / ratio if ratio >= 1 else longer * ratio)
