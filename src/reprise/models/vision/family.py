"""What every family of models that read pictures has in common."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from reprise.backends.base import Activation, Floats
from reprise.errors import InvalidValue
from reprise.models.families import text_config
from reprise.models.families.config import MAX_HEAD_DIM, MAX_LAYERS, Config
from reprise.models.reader.encoder import EncoderReader, EncoderSpec
from reprise.models.spec import FeedSpec, ModelSpec
from reprise.models.vision.tower import Grid, Tower
from reprise.text.chat.pictures import PictureTags
from reprise.validation import require_choice, require_number

Size = tuple[int, int]  # Width and height, in pixels.
Pieces = Sequence[str | int]  # Text, or so many positions that are fed features.
CLIP_COLOURS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_ACTIVATIONS: dict[str, Activation] = {"gelu_pytorch_tanh": "gelu", "silu": "silu"}


class Vision(ABC):
    """How a model sees. It holds no weights, and raises InvalidValue for options that we lack."""

    tags: ClassVar[PictureTags]
    margin: ClassVar[str] = ""  # Plain text on either side of a picture.
    probe: ClassVar[str]  # A tensor that every checkpoint with the tower has.
    # What transformers assumes where vision_config, or the processor's config, is silent.
    tower_defaults: ClassVar[Mapping[str, Any]]
    processor_defaults: ClassVar[Mapping[str, Any]]

    encoder: EncoderSpec
    merge_size: int
    feed = FeedSpec()
    most_uncut = 0  # The most features that attend to each other.

    def __init__(
        self, config: dict[str, Any], processor: Mapping[str, Any], text: ModelSpec
    ) -> None:
        self.config, self.text = Config(text.family, config), text
        self.tower = Config(text.family, {**self.tower_defaults, **config["vision_config"]})
        given = {name: value for name, value in processor.items() if value is not None}
        usual = {
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "resample": Image.Resampling.BICUBIC,
        }
        self.options = Config(text.family, usual | dict(self.processor_defaults) | given)
        self.patch_size = self.tower.count("patch_size", most=256)
        self.token = self.config.count("image_token_id", config.get("image_token_index"), least=0)
        self.mean, self.deviation = self._colours("image_mean", 0), self._colours("image_std", 1e-6)
        self._resampling = Image.Resampling(self.options.count("resample", least=0, most=5))
        # All that its features depend on, beyond the pixels and the model's identity.
        self.digest = sha256(json.dumps(self.options, sort_keys=True).encode()).digest()

    @abstractmethod
    def pieces(self, size: Size) -> Pieces:
        """What stands in a prompt for a picture of this size."""

    @abstractmethod
    def views(self, image: Image.Image) -> list[Image.Image]:
        """What goes through the tower. The features of each follow those of the last."""

    @abstractmethod
    def read_tower(self, reader: EncoderReader) -> Tower: ...

    def grid(self, size: Size) -> Grid:
        """How a picture's features are laid out, for a decoder with three axes."""
        raise NotImplementedError

    def resized(self, image: Image.Image, size: Size) -> Image.Image:
        return image if image.size == size else image.resize(size, self._resampling)

    def side(self, option: str, key: str) -> int:
        """A length in one of the processor's sizes."""
        sizes = self.options.get(option)
        return Config("", sizes if isinstance(sizes, dict) else {}).count(key)

    def encoder_spec(
        self, layers: str = "num_hidden_layers", heads: str = "num_attention_heads", **fields: Any
    ) -> EncoderSpec:
        """The first two name options. `fields` are those that the config does not have."""
        tower = self.tower
        width, count = tower.count("hidden_size"), tower.count(heads)
        activation = tower.get("hidden_activation") or tower["hidden_act"]
        # An MLP without a gate comes with layer norms, and has GELU.
        require_choice(
            "hidden_act", activation, list(_ACTIVATIONS)[: 1 if fields["centred"] else 2]
        )
        if (head_dim := tower.count("head_dim", width // count, most=MAX_HEAD_DIM)) % 4:
            raise InvalidValue("The vision tower's head_dim must be a multiple of 4.")
        return EncoderSpec(
            width=width,
            mlp_size=tower.count("intermediate_size"),
            layers=tower.count(layers, most=MAX_LAYERS),
            heads=count,
            kv_heads=tower.count("num_key_value_heads", count),
            head_dim=head_dim,
            epsilon=tower.number("layer_norm_eps", tower.get("rms_norm_eps", 1e-6), 1),
            activation=_ACTIVATIONS[activation],
            **fields,
        )

    def new_tower(self, **parts: Any) -> Tower:
        parts.setdefault("frequencies", np.zeros((2, self.encoder.head_dim // 2), np.float32))
        return Tower(
            patch_size=self.patch_size,
            merge_size=self.merge_size,
            mean=self.mean,
            deviation=self.deviation,
            **parts,
        )

    def frequencies(self, usual_theta: float) -> Floats:
        """Of a whole head, of which each axis turns half."""
        theta = Config("", self.tower | (self.tower.get("rope_parameters") or {}))
        steps = np.arange(0, self.encoder.head_dim, 2) / self.encoder.head_dim
        return np.asarray(theta.number("rope_theta", usual_theta, 1e30, 1) ** -steps, np.float32)

    @property
    def text_options(self) -> dict[str, Any]:
        return dict(text_config(self.config))

    def _colours(self, option: str, least: float) -> Floats:
        values = self.options[option]
        values = values if isinstance(values, list) and len(values) == 3 else [values] * 3
        for value in values:
            require_number(option, value, least, 1e6)
        return np.array(values, np.float32)


def by_axis(first: Floats, second: Floats) -> Floats:
    """As `Tower.frequencies`: some pairs that turn with the row, and then some with the column."""
    return np.block([[first, 0 * second], [0 * first, second]])
