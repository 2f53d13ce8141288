"""Taking the parts of an encoder, of pictures or of text, from a checkpoint."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reprise.backends.base import Activation, Backend, Floats, HeadNorms, KvShape, LayerNorm, Norm
from reprise.backends.weights import DenseWeight
from reprise.models.encoder import Bounds, Gated, Gelu, Layer, Linear, Normalize, Operation
from reprise.models.reader.parts import Part, stacked
from reprise.models.source import Checkpoint


class LayerNames(NamedTuple):
    attention_norm: str
    qkv: tuple[str, ...]  # One matrix, or three.
    output: str
    mlp_norm: str
    up: str
    down: str
    gate: str | None = None
    head_norms: tuple[str, str] | None = None  # With these, values are normed too.
    attention_post_norm: str | None = None
    mlp_post_norm: str | None = None


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    width: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    activation: Activation
    centred: bool  # Whether its norms are layer norms, or RMS.
    biased: bool
    has_exact_gelu: bool = False
    norms_sums: bool = False  # As `Layer` has it.
    scale: float = 1
    clamped: bool = False  # Whether each product comes with bounds.


@dataclass(frozen=True)
class EncoderReader:
    spec: EncoderSpec
    checkpoint: Checkpoint
    backend: Backend

    def floats(self, name: str, *shape: int) -> Floats:
        if len(shape) < 2:
            return self.checkpoint.take_floats(name, *shape)
        return self.checkpoint.take(name, *shape).floats().reshape(shape)

    def norm(self, name: str, width: int | None = None) -> Normalize:
        width, epsilon = width or self.spec.width, self.spec.epsilon
        gain = self.floats(f"{name}.weight", width)
        if self.spec.centred:
            return Normalize(LayerNorm(gain, self.floats(f"{name}.bias", width), epsilon))
        return Normalize(Norm(gain, epsilon))

    def linear(self, name: str, outputs: int, inputs: int, biased: bool) -> Linear:
        return self._stack(self._part(name, outputs, inputs, biased))

    def of_floats(self, weights: Floats, bias: Floats | None = None) -> Linear:
        """For weights that have been rearranged. They are [output] and then any axes of inputs."""
        rows = np.ascontiguousarray(weights.reshape(len(weights), -1))
        return self._stack(Part(DenseWeight("float32", rows), bias))

    def layers(
        self, at: str, names: LayerNames, order: NDArray[np.intp] | None = None
    ) -> list[Layer]:
        """`order` is that of a head's dimensions in which its two halves turn together."""
        order = np.arange(self.spec.head_dim) if order is None else order
        return [self._layer(f"{at}.{number}.", names, order) for number in range(self.spec.layers)]

    def _layer(self, at: str, names: LayerNames, order: NDArray[np.intp]) -> Layer:
        spec, dim, head_norms = self.spec, self.spec.head_dim, HeadNorms()

        def rms(name: str | None) -> Norm | None:
            return (
                Norm(self.floats(f"{at}{name}.weight", spec.width), spec.epsilon) if name else None
            )

        def product(name: str, outputs: int, inputs: int, post_norm: str | None = None) -> Linear:
            part = self._inner_part(at + name, outputs, inputs)
            return Linear(self._stack(part).matrix, *self._bounds(at + name), rms(post_norm))

        if names.head_norms:
            gains = [self.floats(f"{at}{name}.weight", dim)[order] for name in names.head_norms]
            gains.append(np.ones(dim, np.float32))
            head_norms = HeadNorms(*(Norm(gain, spec.epsilon) for gain in gains))
        up: list[Operation] = [
            own := product(names.up, spec.mlp_size, spec.width),
            Gelu(spec.has_exact_gelu),
        ]
        if names.gate:
            up = [Gated(product(names.gate, spec.mlp_size, spec.width), own, spec.activation)]
        return Layer(
            attention_norm=self.norm(at + names.attention_norm),
            mlp_norm=self.norm(at + names.mlp_norm),
            norms_sums=spec.norms_sums,
            qkv=self._qkv([at + name for name in names.qkv], order),
            head_norms=head_norms,
            shape=KvShape(1, spec.kv_heads, dim, spec.heads // spec.kv_heads),
            scale=spec.scale,
            output=product(names.output, spec.width, spec.heads * dim, names.attention_post_norm),
            up=up,
            down=product(names.down, spec.width, spec.mlp_size, names.mlp_post_norm),
        )

    def _qkv(self, names: list[str], order: NDArray[np.intp]) -> list[Linear]:
        spec, dim = self.spec, self.spec.head_dim
        sizes = [heads * dim for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
        if len(names) == 1:
            return [self._stack(self._inner_part(names[0], sum(sizes), spec.width))]
        queries, keys, values = map(self._inner_part, names, sizes, [spec.width] * 3)
        parts = queries.of_each_head(dim, order), keys.of_each_head(dim, order), values
        if not spec.clamped:
            return [self._stack(*parts)]
        bounds = map(self._bounds, names)
        return [
            Linear(self._stack(part).matrix, *own) for part, own in zip(parts, bounds, strict=True)
        ]

    def _inner_part(self, name: str, outputs: int, inputs: int) -> Part:
        return self._part(name, outputs, inputs, self.spec.biased)

    def _bounds(self, name: str) -> tuple[Bounds | None, Bounds | None]:
        """Of its input and of its output. They lie beside the module that has the weights."""

        def pair(side: str) -> Bounds:
            at = f"{name.rpartition('.')[0]}.{side}"
            return self.floats(f"{at}_min").item(), self.floats(f"{at}_max").item()

        return (pair("input"), pair("output")) if self.spec.clamped else (None, None)

    def _part(self, name: str, outputs: int, inputs: int, biased: bool) -> Part:
        weight = self.checkpoint.take(f"{name}.weight", outputs, inputs)
        return Part(weight, self.floats(f"{name}.bias", outputs) if biased else None)

    def _stack(self, *parts: Part) -> Linear:
        return Linear(self.backend.matrix(*stacked(parts)))
