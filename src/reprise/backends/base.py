"""What a decoder and the engine may ask of a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
# A backend's own handles: packed weights, and activations with a row for each token of a step.
Matrix = Any
Tensor = Any


@dataclass(frozen=True, slots=True)
class Norm:
    """RMS normalisation."""

    gain: Floats
    epsilon: float


@dataclass(frozen=True, slots=True)
class KvShape:
    layers: int
    heads: int
    head_dim: int

    @property
    def token_bytes(self) -> int:
        """A key and a value in 16 bits. A backend may need a little more."""
        return self.layers * self.heads * self.head_dim * 2 * 2


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's work. Sequence i brings `counts[i]` tokens from position `starts[i]` on.

    It wants logits for the last `scored[i]` of them. `tokens` and `tables` hold every sequence's
    tokens and block table, end to end.
    """

    tokens: Sequence[int]
    starts: Sequence[int]
    counts: Sequence[int]
    scored: Sequence[int]
    table_sizes: Sequence[int]
    tables: Sequence[int]


class Ops(Protocol):
    """Every operation computes each row from that row and the cache alone, bit for bit."""

    def embed(self, table: Matrix) -> Tensor:
        """The table's row for each token."""

    def angles(self, frequencies: Floats) -> Tensor:
        """The rotary angles of each token's position."""

    def linear(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, plus: Tensor | None = None
    ) -> Tensor:
        """norm(x) @ matrix + plus."""

    def store(
        self,
        qkv: Tensor,
        angles: Tensor,
        layer: int,
        query_norm: Norm | None,
        key_norm: Norm | None,
    ) -> Tensor:
        """Norm and rotate queries and keys, cache the keys and values, and return the queries."""

    def attend(self, queries: Tensor, layer: int, window: int | None) -> Tensor:
        """Causal attention over the cache, or over its last `window` positions."""

    def scored(self, x: Tensor) -> Tensor:
        """The rows that need logits."""


class Runner(Protocol):
    """A model with its KV cache."""

    arithmetic: str
    block_bytes: int

    def run(self, batch: Batch) -> Floats:
        """The logits last until the next call."""

    def copy(self, source: int, target: int) -> None: ...

    def export(self, block: int) -> bytes:
        """A block in the stored layout, which is the same for every backend."""

    def restore(self, block: int, kv: memoryview) -> None:
        """Any thread may fill a block that no batch uses."""

    def release_memory(self) -> None:
        """Give back the memory of a cache that holds nothing."""


class Backend(Protocol):
    @property
    def arithmetic(self) -> str:
        """Two backends with the same name here compute the same bits."""

    def matrix(
        self, weights: Sequence[NDArray[Any]], bias: Floats | None = None, *, gated: bool = False
    ) -> Matrix:
        """Stack weights of shape [outputs, inputs]. Gated, a pair yields silu(first) * second.

        They are float32, float16, or the bits of bfloat16 as uint16.
        """

    def block_bytes(self, shape: KvShape) -> int: ...

    def cache_budget(self, utilization: float | None) -> int:
        """Bytes for the KV cache, given the share of memory for it and the weights together."""

    def compile(self, forward: Callable[[Ops], Tensor], shape: KvShape, blocks: int) -> Runner: ...
