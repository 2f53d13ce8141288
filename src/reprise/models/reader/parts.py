"""Taking a decoder's smallest parts from a checkpoint: norms, and matrices."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reprise.backends.base import Activation, Backend, Floats, Matrices, Matrix, Norm, Stack
from reprise.backends.weights import Rows, Weight
from reprise.models.adapters.sites import Origin, Sites
from reprise.models.decoder import Projection
from reprise.models.source import Checkpoint
from reprise.models.spec import ModelSpec, TensorNames


class Part(NamedTuple):
    """Some rows of a matrix, and their biases if it has any."""

    weight: Weight
    bias: Floats | None = None
    origin: Origin | None = None  # Only if there are adapters.

    def rows(self, chosen: Rows) -> "Part":
        origin = self.origin and self.origin._replace(rows=self.origin.rows[chosen])
        bias = None if self.bias is None else self.bias[chosen]
        return Part(self.weight.rows(chosen), bias, origin)

    def split(self, *sizes: int) -> Iterator["Part"]:
        return (self.rows(slice(*ends)) for ends in pairwise((0, *accumulate(sizes))))

    def of_each_head(self, head_rows: int, chosen: NDArray[np.intp]) -> "Part":
        """The chosen rows of each head, in that order."""
        if np.array_equal(chosen, np.arange(head_rows)):
            return self
        return self.rows(np.arange(self.weight.shape[0]).reshape(-1, head_rows)[:, chosen].ravel())


@dataclass
class PartReader:
    """`at` is the start of the names within one layer or one MLP, dot included."""

    spec: ModelSpec
    checkpoint: Checkpoint
    backend: Backend
    sites: Sites | None  # None if it takes no adapters.

    @property
    def names(self) -> TensorNames:
        return self.spec.names

    @property
    def hidden(self) -> int:
        return self.spec.hidden_size

    def floats(self, name: str, *shape: int) -> Floats:
        return self.checkpoint.take_floats(name, *shape)

    def norm(self, name: str, width: int | None = None) -> Norm:
        gain = self.floats(f"{name}.weight", width or self.hidden)
        return Norm(gain + np.float32(self.spec.gain_offset), self.spec.norm_epsilon)

    def optional_norm(self, at: str, name: str | None, width: int | None = None) -> Norm | None:
        return self.norm(at + name, width) if name else None

    def part(self, name: str, outputs: int, inputs: int = 0, *, biased: bool = False) -> Part:
        """By default, of one that reads the hidden state."""
        shape = outputs, inputs or self.hidden
        weight = self.checkpoint.take(f"{name}.weight", *shape)
        origin = Origin(name, shape, np.arange(outputs)) if self.sites else None
        return Part(weight, self.floats(f"{name}.bias", outputs) if biased else None, origin)

    def stack(
        self, *parts: Part, gate: Activation | None = None, norm: Norm | None = None
    ) -> Matrix:
        return self.backend.matrix(*stacked(parts), gate, norm)

    def projection(
        self, *parts: Part, norm: Norm | None = None, post_norm: Norm | None = None
    ) -> Projection:
        """Unlike a bare matrix, it takes adapters."""
        origins = [part.origin for part in parts if part.origin]
        adapters = self.sites.add(origins) if self.sites else None
        return Projection(self.stack(*parts, norm=norm), post_norm, adapters)

    def stack_each(
        self,
        members: Iterable[Sequence[Part]],
        gate: Activation | None = None,
        norm: Norm | None = None,
    ) -> Matrices:
        return self.backend.matrices(list(map(stacked, members)), gate, norm)

    def matrix(
        self, name: str, outputs: int, biased: bool = False, norm: Norm | None = None
    ) -> Matrix:
        """One that reads the hidden state."""
        return self.stack(self.part(name, outputs, biased=biased), norm=norm)

    def output(
        self, name: str, inputs: int, biased: bool = False, post_norm: Norm | None = None
    ) -> Projection:
        """One that writes the hidden state."""
        part = self.part(name, self.hidden, inputs, biased=biased)
        return self.projection(part, post_norm=post_norm)


def stacked(parts: Sequence[Part]) -> Stack:
    weights, biases, _ = zip(*parts, strict=True)
    return Stack(weights, None if biases[0] is None else np.concatenate(biases))
