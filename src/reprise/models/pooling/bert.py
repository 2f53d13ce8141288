"""BERT and RoBERTa: encoders of text, which norm each sum after it is made."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reprise.backends.base import Backend, Floats, LayerNorm
from reprise.backends.weights import dense
from reprise.errors import InvalidValue
from reprise.models.encoder import Normalize, count_blocks, cut_into_batches
from reprise.models.families.config import MAX_HEAD_DIM, MAX_LAYERS, Config
from reprise.models.pooling.recipe import POOLINGS, Recipe
from reprise.models.reader.encoder import EncoderReader, EncoderSpec, LayerNames
from reprise.models.source import Checkpoint
from reprise.validation import require_choice

BLOCK_SIZE = 16  # Many texts are short.
_NAMES = LayerNames(
    attention_norm="attention.output.LayerNorm",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    output="attention.output.dense",
    mlp_norm="output.LayerNorm",
    up="intermediate.dense",
    down="output.dense",
)
_IS_EXACT = {"gelu": True, "gelu_new": False, "gelu_pytorch_tanh": False}
_UNUSED = "pooler.", "embeddings.position_ids", "embeddings.token_type_ids"


class Encoded(NamedTuple):
    tokens: Sequence[int]
    second: int | None = None  # Where the tokens of the second type start, in a pair.


@dataclass(frozen=True, kw_only=True)
class BertSpec:
    family: str
    encoder: EncoderSpec
    vocab_size: int
    positions: int  # In its table.
    types: int
    padding: int | None  # RoBERTa's token for it. Positions count from just after that number.
    quantization: None = None
    quant_method: None = None

    @property
    def max_positions(self) -> int:
        return self.positions - (0 if self.padding is None else self.padding + 1)


def read_bert_spec(options: dict[str, Any]) -> BertSpec:
    config = Config(options["model_type"], options)
    width, heads = config.count("hidden_size", 768), config.count("num_attention_heads", 12)
    if width % (2 * heads) or width // heads > MAX_HEAD_DIM:
        raise InvalidValue(f"a head's size must be even and at most {MAX_HEAD_DIM}.")
    require_choice("hidden_act", activation := config.get("hidden_act", "gelu"), list(_IS_EXACT))
    kind = config.get("position_embedding_type") or "absolute"
    require_choice("position_embedding_type", kind, ["absolute"])
    for name in filter(config.flag, ("is_decoder", "quantization_config")):
        raise InvalidValue(f"{name} is not supported in an encoder.")
    encoder = EncoderSpec(
        width=width,
        mlp_size=config.count("intermediate_size", 3072),
        layers=config.count("num_hidden_layers", 12, most=MAX_LAYERS),
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        epsilon=config.number("layer_norm_eps", 1e-12, 1),
        activation="gelu",
        has_exact_gelu=_IS_EXACT[activation],
        centred=True,
        norms_sums=True,
        biased=True,
    )
    return BertSpec(
        family=config.family,
        encoder=encoder,
        vocab_size=config.count("vocab_size"),
        positions=config.count("max_position_embeddings", 512),
        types=config.count("type_vocab_size", 2),
        padding=None if config.family == "bert" else config.count("pad_token_id", 1, least=0),
    )


class _BertReader(EncoderReader):
    def norm(self, name: str, width: int | None = None) -> Normalize:
        """The first checkpoints have other names for a norm's weights."""
        if f"{name}.gamma" not in self.checkpoint:
            return super().norm(name, width)
        gain, bias = (self.floats(f"{name}.{own}", self.spec.width) for own in ("gamma", "beta"))
        return Normalize(LayerNorm(gain, bias, self.spec.epsilon))


class Bert:
    """One thread at a time may run it."""

    def __init__(
        self, spec: BertSpec, recipe: Recipe, checkpoint: Checkpoint, backend: Backend, longest: int
    ) -> None:
        self._spec, self._poolings, width = spec, recipe.poolings, spec.encoder.width
        reader, first = _BertReader(spec.encoder, checkpoint, backend), "word_embeddings.weight"
        wrapper = "bert." if spec.padding is None else "roberta."
        at = "" if f"embeddings.{first}" in checkpoint else wrapper
        words = dense(checkpoint.take(f"{at}embeddings.{first}", spec.vocab_size, width))
        self._words = replace(words, data=words.data.copy())  # The file may be replaced.
        self._positions, self._types = (
            reader.floats(f"{at}embeddings.{name}_embeddings.weight", count, width)
            for name, count in (("position", spec.positions), ("token_type", spec.types))
        )
        self._norm = reader.norm(f"{at}embeddings.LayerNorm")
        self._layers = reader.layers(f"{at}encoder.layer", _NAMES)
        self._classifier = []
        if recipe.task == "score":
            names = f"{at}pooler.dense", "classifier"
            names = names if spec.padding is None else ("classifier.dense", "classifier.out_proj")
            self._classifier = [
                (reader.floats(f"{name}.weight", size, width), reader.floats(f"{name}.bias", size))
                for name, size in zip(names, (width, 1), strict=True)
            ]
        checkpoint.ignore("cls.", "lm_head.", *(at + name for name in _UNUSED))
        checkpoint.require_all_taken()

        self.chunk_tokens = 4 * backend.workspace_rows  # With each text filled up to a block.
        blocks = count_blocks([max(self.chunk_tokens, longest)], BLOCK_SIZE)
        self._workspace = backend.workspace(self._layers[0].shape, blocks, BLOCK_SIZE)
        # Positions are in the embeddings, so every angle is zero.
        still = np.repeat(np.array([1, 0], np.float32), spec.encoder.head_dim // 2)
        self._angles = self._workspace.put(np.tile(still, (backend.workspace_rows, 1)))

    def run(self, texts: Sequence[Encoded]) -> list[Floats]:
        """The pooled row of each. If there are several, they must fit `chunk_tokens`."""
        workspace, lengths = self._workspace, [len(text.tokens) for text in texts]
        batches = list(cut_into_batches(lengths, workspace.rows, BLOCK_SIZE))
        embedded = np.vstack(list(map(self._embed, texts)))
        parts = np.split(embedded, range(workspace.rows, len(embedded), workspace.rows))
        xs = [
            workspace.run(self._norm, batch, workspace.put(part))
            for batch, part in zip(batches, parts, strict=True)
        ]
        for layer in self._layers:
            xs = layer.run_through(workspace, batches, xs, [self._angles[: len(x)] for x in xs])
        rows = np.vstack(list(map(workspace.get, xs)))
        return [self._pool(rows[a:b]) for a, b in pairwise(accumulate(lengths, initial=0))]

    def _embed(self, text: Encoded) -> Floats:
        tokens: NDArray[np.intp] = np.array(text.tokens, np.intp)
        rows = self._words.rows(tokens).floats()
        second = len(tokens) if text.second is None else text.second
        rows[:second] += self._types[0]
        rows[second:] += self._types[min(1, len(self._types) - 1)]
        if (padding := self._spec.padding) is None:
            rows += self._positions[: len(tokens)]
        else:
            rows += self._positions[padding + np.cumsum(tokens != padding) * (tokens != padding)]
        return rows

    def _pool(self, rows: Floats) -> Floats:
        if not self._classifier:
            return np.hstack([POOLINGS[name](rows) for name in self._poolings])
        # NumPy's own sums have one order. Those of its BLAS depend on the threads.
        (inner, inner_bias), (outer, outer_bias) = self._classifier
        score: Floats = (outer * np.tanh((inner * rows[0]).sum(1) + inner_bias)).sum(1) + outer_bias
        return score
