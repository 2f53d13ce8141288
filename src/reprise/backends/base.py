"""What a decoder and the engine may ask of a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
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
    group: int = 1  # Query heads for each KV head.

    @property
    def token_bytes(self) -> int:
        """A key and a value in 16 bits. A backend may need a little more."""
        return self.layers * self.heads * self.head_dim * 2 * 2


class Draw(NamedTuple):
    """How to choose a token from logits, as engine/sampling.py does. By default, the best."""

    temperature: float = 0
    reach: float = 0  # How far below the best logit the token's may be.
    top_k: int = 0
    top_p: float = 1
    chance: float = 0
    shown: bool = False  # Whether the engine needs the logits too.


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's work. Sequence i brings `counts[i]` tokens from position `starts[i]` on.

    It wants logits for the last `scored[i]` of them. `tokens` and `tables` hold every sequence's
    tokens and block table, end to end. To a runner that draws, the token `~row` is the one that the
    step before draws for that scored row.
    """

    tokens: Sequence[int]
    starts: Sequence[int]
    counts: Sequence[int]
    scored: Sequence[int]
    table_sizes: Sequence[int]
    tables: Sequence[int]
    draws: Sequence[Draw] = ()  # For each scored row, if the runner draws.


class Outcome(NamedTuple):
    """For each scored row. A runner that draws fills in only the logits that are to be shown."""

    logits: Floats
    tokens: Sequence[int] = ()  # Negative where the logits are not finite.


class Export(NamedTuple):
    """A block on its way out. The block itself may be written again at once."""

    size: int  # Of the memory that it holds.
    arrived: Callable[[], bytes | memoryview]  # Waits for it.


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
    step_tokens: int  # The most in one batch.
    draws: bool  # Whether it chooses tokens itself, so that a step can follow one under way.

    def launch(self, batch: Batch) -> Callable[[], Outcome]:
        """Returns what waits for the outcome, which lasts until the next is waited for."""

    def copy(self, source: int, target: int) -> None: ...

    def export(self, block: int, into: Bytes | None = None) -> Export:
        """A block in the stored layout, in memory from `Backend.host_memory` or its own."""

    def restore(self, block: int, kv: memoryview) -> None:
        """Any thread may fill a block that no batch uses."""

    def release_memory(self) -> None:
        """Give back the memory of a cache that holds nothing."""


class Backend(Protocol):
    device_name: str  # As --device has it.
    backlog_bytes: int  # The most that may wait for a slow store, which a fast device outruns.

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

    def cache_budget(self, utilization: float | None, share: float) -> int:
        """Bytes for the KV cache, given the part of memory for it and the weights together.

        Without that, it has a default size, for a process that has `share` of the machine.
        """

    def host_memory(self, size: int) -> Bytes | None:
        """Memory beyond the device's own, if there is such a thing."""

    def compile(
        self, forward: Callable[[Ops], Tensor], shape: KvShape, blocks: int, context: int
    ) -> Runner: ...
