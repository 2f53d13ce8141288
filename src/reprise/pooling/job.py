"""What is asked of a pooling model, and what it answers. Both can go to another process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from reprise.backends.base import Floats
from reprise.cache.labels import Namespace
from reprise.errors import InvalidValue
from reprise.models.pooling.recipe import Task
from reprise.validation import require_integer


class Pair(NamedTuple):
    query: str
    document: str


Input = str | Pair | list[int]


class Rules(NamedTuple):
    """How texts become tokens."""

    truncate: int | None = None  # To so many tokens or, with -1, to the model's length,
    keeps_start: bool = True  # and by default from the end.
    add_special_tokens: bool = True
    instruction: str | None = None
    query_tokens: int = 0  # A pair's texts are first cut to these, unless they are 0.
    document_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Job:
    inputs: Sequence[Input]
    rules: Rules = Rules()  # noqa: RUF009
    tenant: str = ""
    namespace: Namespace = field(default_factory=Namespace)
    field: str = "input"  # What errors call the inputs.


class Result(NamedTuple):
    tokens: Sequence[int]
    row: Floats  # As the model gave it: not yet normalized, or a logit.
    cached_tokens: int = 0


class PoolerInfo(NamedTuple):
    """All that a protocol must know of a pooling model."""

    task: Task
    max_model_len: int
    width: int
    has_activation: bool  # Whether its vectors are normalized, or its scores probabilities.
    dimensions: int | None = None  # Unless a request says.

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is not None:
            require_integer("dimensions", dimensions, 1, self.width)

    def vector(self, result: Result, dimensions: int | None, normalize: bool | None) -> Floats:
        row = result.row[: dimensions or self.dimensions]
        return (
            _normalized(row) if (self.has_activation if normalize is None else normalize) else row
        )

    def scores(self, results: Sequence[Result], activate: bool | None) -> list[Result]:
        """One for each pair, whose row is the score. A model that embeds has given two for each."""
        if self.task == "embed":
            cut = [own._replace(row=own.row[: self.dimensions]) for own in results]
            return list(map(_cosine, cut[::2], cut[1::2]))
        if not self.has_activation or activate is False:
            return list(results)
        return [own._replace(row=np.exp(-np.logaddexp(0, -own.row))) for own in results]


def pairs_of(queries: str | Sequence[str], documents: str | Sequence[str]) -> list[Pair]:
    """One query with each document, or each with its own."""
    firsts, seconds = (
        [own] if isinstance(own, str | Mapping) else own for own in (queries, documents)
    )
    if not all(isinstance(text, str) for text in (*firsts, *seconds)):
        raise InvalidValue("Queries and documents must be strings.", "documents")
    if len(firsts) not in (1, len(seconds)):
        raise InvalidValue(
            f"There are {len(firsts)} queries for {len(seconds)} documents. Give one for them all, "
            "or one for each.",
            "queries",
        )
    return [Pair(firsts[number % len(firsts)], text) for number, text in enumerate(seconds)]


def _normalized(row: Floats) -> Floats:
    return row / np.float32(max(1e-12, np.square(row).sum(dtype=np.float64) ** 0.5))


def _cosine(a: Result, b: Result) -> Result:
    cosine = (_normalized(a.row) * _normalized(b.row)).sum(keepdims=True)
    return Result([*a.tokens, *b.tokens], cosine, a.cached_tokens + b.cached_tokens)
