"""Building the decoder that a spec describes, from a checkpoint's weights."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from reprise.backends.base import Backend, FeatureShape, Matrix, Norm
from reprise.backends.weights import Weight
from reprise.models.adapters.sites import Sites
from reprise.models.decoder import Body, Decoder, Head, Layer, PerLayerInput
from reprise.models.reader.feed_forwards import FeedForwardReader
from reprise.models.reader.mixers import MixerReader
from reprise.models.reader.parts import PartReader
from reprise.models.source import Checkpoint
from reprise.models.spec import LayerSpec, ModelSpec


def read_decoder(
    spec: ModelSpec, checkpoint: Checkpoint, backend: Backend, sites: Sites | None = None
) -> Decoder:
    """With `sites`, it takes adapters, and adds to them each product that does."""
    if (newer := spec.newer_names) and f"{newer.layers}.0.{newer.router}.weight" in checkpoint:
        spec = replace(spec, names=newer)
    decoder = _DecoderReader(spec, checkpoint, backend, sites).read()
    drafting = range(len(spec.layers), len(spec.layers) + spec.draft_layers)
    checkpoint.ignore(*(f"{spec.names.layers}.{number}." for number in drafting))
    checkpoint.require_all_taken()
    return decoder


class _DecoderReader(PartReader):
    def __init__(self, *context: Any) -> None:
        super().__init__(*context)
        self._mixers, self._feed_forwards = MixerReader(*context), FeedForwardReader(*context)

    def read(self) -> Decoder:
        spec, names = self.spec, self.names
        embedding = self.matrix(names.embedding, spec.vocab_size)
        head = self._head(embedding)
        body = Body(
            embedding=embedding,
            embedding_scale=spec.embedding_scale,
            layers=[self._layer(number, layer) for number, layer in enumerate(spec.layers)],
            last_caching_layer=sum(not layer.shares_kv for layer in spec.layers) - 1,
            features=FeatureShape(self.hidden, 1 + spec.feed.deep_layers) if spec.feed else None,
        )
        return Decoder(body, head)

    def _head(self, embedding: Matrix) -> Head:
        spec, name, norm = self.spec, self.names.head, self.norm(self.names.final_norm)
        if spec.output != "logits":
            self.checkpoint.ignore(name)
            return Head(norm, self.matrix("score", 1) if spec.output == "score" else None, 0)
        norm = Norm(norm.gain * np.float32(spec.logit_scale), norm.epsilon)
        is_tied = spec.tied_embeddings and f"{name}.weight" not in self.checkpoint
        matrix = embedding if is_tied else self.matrix(name, spec.vocab_size, norm=norm)
        return Head(norm, matrix, spec.logit_soft_cap)

    def _layer(self, number: int, layer: LayerSpec) -> Layer:
        names, at = self.names, f"{self.names.layers}.{number}."
        has_input = self.spec.per_layer_input_size > 0
        return Layer(
            mixer=self._mixers.read(at, layer, self.spec.cache_index(number)),
            feed_forwards=list(self._feed_forwards.read(at, layer)),
            post_norm=self.optional_norm(at, names.mlp_post_norm),
            per_layer_input=self._per_layer_input(at, number) if has_input else None,
            scale=self.floats(at + names.layer_scale, 1).item() if names.layer_scale else 1,
        )

    def _per_layer_input(self, at: str, number: int) -> PerLayerInput:
        size, (tables, projections, norm) = self.spec.per_layer_input_size, self._per_layer_inputs
        start, stop = number * size, (number + 1) * size
        post_norm = self.norm(f"{at}post_per_layer_input_norm")
        return PerLayerInput(
            table=self.backend.matrix([tables.columns(start, stop)]),
            size=size,
            projection=self.backend.matrix([projections.rows(slice(start, stop))]),
            norm=norm,
            gate=self.projection(self.part(f"{at}per_layer_input_gate", size)),
            output=self.output(f"{at}per_layer_projection", size, post_norm=post_norm),
        )

    @cached_property
    def _per_layer_inputs(self) -> tuple[Weight, Weight, Norm]:
        """Checkpoints hold these for all the layers together."""
        spec, take = self.spec, self.checkpoint.take
        width = len(spec.layers) * spec.per_layer_input_size
        return (
            take("model.embed_tokens_per_layer.weight", spec.vocab_size, width),
            take("model.per_layer_model_projection.weight", width, self.hidden),
            self.norm("model.per_layer_projection_norm", spec.per_layer_input_size),
        )
