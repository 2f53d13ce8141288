"""What a decoder and the engine may ask of a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from reprise.backends.weights import Floats as Floats
from reprise.backends.weights import Weight
from reprise.cache.layout import Layout
from reprise.cache.slots import Slot
from reprise.cache.states import StatePlan

Bytes = NDArray[np.uint8]
Tokens = NDArray[np.intp]
# A backend's own handles: packed weights, and activations with a row for each token of a step.
Matrix = Any
Matrices = Any  # Of one shape: one for each expert, or for each head.
Tensor = Any
Array = Any  # Rows of numbers on the device, which outlast a step.
Activation = Literal["silu", "gelu", "sigmoid", "clamped_silu"]  # The last is gpt-oss's.


@dataclass(frozen=True, slots=True)
class Norm:
    """RMS normalisation."""

    gain: Floats
    epsilon: float


@dataclass(frozen=True, slots=True)
class LayerNorm:
    gain: Floats
    bias: Floats
    epsilon: float


class FeatureShape(NamedTuple):
    """What a picture feeds to one position: an embedding, and then what some layers add."""

    width: int  # Of each part.
    parts: int


@dataclass(frozen=True, slots=True)
class KvShape:
    """A group of like attention layers."""

    layers: int
    heads: int
    head_dim: int
    group: int = 1  # Query heads for each KV head.
    window: int | None = None  # How far back they attend, if not all the way.
    # Of latent attention, which has one head. Its key is its value, and so many rotated numbers.
    turned_dim: int = 0

    @property
    def token_bytes(self) -> int:
        """A key and a value in 16 bits. A backend may need a little more."""
        return self.layers * self.heads * self._numbers * 2

    @property
    def narrow_token_bytes(self) -> int:
        """A key and a value in 8 bits, each with a float32 scale for each head."""
        return self.layers * self.heads * (self._numbers + 8)

    @property
    def _numbers(self) -> int:
        return self.head_dim + (self.turned_dim or self.head_dim)


class Scoring(NamedTuple):
    """How the product of a query and a key becomes a score, beyond dividing by sqrt(head_dim)."""

    scale: float = 1
    growth: float = 0  # The scale is times 1 + growth * log(1 + position // period).
    period: int = 1
    cap: float = 0  # A soft limit, if it is not zero.
    two_way: bool = False  # Whether a row also sees the keys after its own, up to its horizon.


class ExpertGroups(NamedTuple):
    """Experts are chosen from the best groups alone. A group ranks by its best few scores' sum."""

    groups: int = 1
    kept: int = 1
    by_best: int = 1


class DeltaShape(NamedTuple):
    """A recurrent layer. Each value head has a matrix from keys to values for its state."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # Of the convolution before it.

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.values


@dataclass(frozen=True, slots=True)
class CacheShape:
    """All that a model keeps of the tokens so far."""

    groups: tuple[KvShape, ...]  # The layers that attend to everything, then those that slide.
    delta: DeltaShape | None = None
    delta_layers: int = 0

    def layout(self, block_bytes: Callable[[KvShape], int], state_bytes: int) -> Layout:
        return Layout(
            block=sum(block_bytes(group) for group in self.groups if not group.window),
            window_block=sum(block_bytes(group) for group in self.groups if group.window),
            window=self.groups[-1].window or 0,
            state=state_bytes,
        )


class KvLayer(NamedTuple):
    """Where one layer's keys and values are."""

    group: KvShape
    layer: int  # Within the group.


class HeadNorms(NamedTuple):
    """All with one epsilon."""

    query: Norm | None = None
    key: Norm | None = None
    value: Norm | None = None


class ExpertWeights(NamedTuple):
    """The two matrices of each expert's MLP."""

    gate_ups: Matrices
    downs: Matrices


class LowRank(NamedTuple):
    """What an adapter adds to a weight: up @ down."""

    down: Floats  # [rank][input]
    up: Floats  # [output][rank]


class Adapters(Protocol):
    """Room for several adapters' changes to one product, each in a slot. Slot 0 stays empty."""

    def pack(self, parts: Sequence[LowRank | None]) -> Any:
        """In the form that `load` takes. This is the slow part, and any thread may do it."""

    def load(self, slot: int, packed: Any) -> None:
        """For the steps that are launched from now on."""


class Stack(NamedTuple):
    """The makings of one matrix: weights whose rows follow each other, and a bias for each row."""

    weights: Sequence[Weight]
    bias: Floats | None = None


@dataclass(frozen=True, slots=True)
class Recurrence:
    """The gated delta rule's own weights."""

    filter: Floats  # [tap][channel]
    rates: Floats  # Of decay, by value head.
    step_bias: Floats
    norm: Norm


class Adjustment(NamedTuple):
    """Changes to a row of logits before a draw, in this order."""

    biased: Tokens
    biases: Floats
    repeated: Tokens  # Their logits are divided by the penalty or, if negative, multiplied.
    repetition_penalty: float
    penalized: Tokens
    penalties: Floats
    banned: Tokens
    allowed: Bytes | None  # Whether each token may be drawn. Those past its end may not.


class Draw(NamedTuple):
    """How to choose a token from logits, as engine/sampling.py does. By default, the best."""

    temperature: float = 0
    cutoff: float = 0  # How far below the best logit the token's may be.
    top_k: int = 0
    top_p: float = 1
    chance: float = 0  # The uniform random number that picks among the tokens.
    needs_logits: bool = False  # Whether the engine wants them as well as the token.
    adjustment: Adjustment | None = None


class RowDetails(NamedTuple):
    """What sets the rows of a step apart from text that follows text."""

    is_fed: NDArray[np.bool_]
    horizons: Tokens  # The last position that each sees in two-way attention.
    places: Tokens  # [row][time, height, width]: where a model with three axes takes it to be.
    features: Sequence[Floats]  # Runs of rows: one for each row that is fed.

    @classmethod
    def plain(cls, positions: Tokens) -> "RowDetails":
        return cls(
            np.zeros(len(positions), bool), positions.copy(), np.tile(positions[:, None], 3), []
        )

    def table(self) -> NDArray[np.int32]:
        """As kernels read it."""
        return np.column_stack([self.is_fed, self.horizons, self.places]).astype(np.int32)


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's work. Sequence i brings `counts[i]` tokens from position `starts[i]` on.

    It wants logits for the last `num_logits[i]` of them. `tokens` and `tables` hold all sequences'
    tokens and block tables, end to end. To a runner that draws, the token `~row` is the one that
    the step before draws from that row of its logits.
    """

    tokens: Sequence[int]
    starts: Sequence[int]
    counts: Sequence[int]
    num_logits: Sequence[int]
    table_sizes: Sequence[int]
    tables: Sequence[Sequence[int]]  # Of slots, with a row for each group of attention layers.
    state_plans: Sequence[StatePlan] = ()  # For each sequence, if there are recurrent layers.
    details: RowDetails | None = None
    adapters: Sequence[int] = ()  # Each sequence's slot, if the model takes adapters.


NOT_FINITE, NONE_ALLOWED = -1, -2  # In place of a token, from a draw that has failed.


class Drawn(NamedTuple):
    token: int
    adjusted: Callable[[], Floats]  # Fetches the row's logits, if only some tokens were allowed.


class Outcome(NamedTuple):
    """For each row of logits. A runner that draws fills in only those that the engine needs."""

    logits: Floats
    drawn: Sequence[Drawn] = ()


class Export(NamedTuple):
    """A block that is being copied off the device. It may be written again at once."""

    size: int  # Of the memory that it holds.
    arrived: Callable[[], bytes | memoryview]  # Waits until the copy is done, and returns it.


class Ops(Protocol):
    """Every operation computes each row from that row and the cache alone, bit for bit."""

    def embed(self, table: Matrix) -> Tensor:
        """The table's row for each token."""

    def feed(self, x: Tensor | None, shape: FeatureShape, part: int) -> Tensor:
        """That part of the features of each row that is fed. Other rows are those of x, or zero."""

    def angles(
        self, frequencies: Floats, magnitude: float = 1, axes: NDArray[np.int32] | None = None
    ) -> Tensor:
        """The rotary angles of each token's position. What turns also grows by the magnitude.

        With axes, each frequency follows that axis of the row's place instead.
        """

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor: ...

    def gelu(self, x: Tensor, exact: bool) -> Tensor:
        """If not exact, it is the approximation by tanh."""

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor: ...

    def linear(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, plus: Tensor | None = None
    ) -> Tensor:
        """norm(x) @ matrix + plus."""

    def adapt(self, x: Tensor, adapters: Any, norm: Norm | None, plus: Tensor) -> Tensor:
        """norm(x) @ the change that the row's adapter makes + plus."""

    def linear_by_head(self, x: Tensor, matrices: Matrices) -> Tensor:
        """Each head of x, times a matrix of its own."""

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Side by side."""

    def combine(
        self,
        x: Tensor,
        *,
        norm: Norm | None = None,
        gate: Tensor | None = None,
        activation: Activation = "sigmoid",
        plus: Tensor | None = None,
        scale: float = 1,
        cap: float = 0,
    ) -> Tensor:
        """y = (norm(x) * activation(gate) + plus) * scale or, with a cap, cap * tanh(y / cap).

        A gate is as wide as x, or one value.
        """

    def store(self, qkv: Tensor, angles: Tensor, kv_layer: KvLayer, norms: HeadNorms) -> Tensor:
        """Norm and rotate queries and keys, cache the keys and values, and return the queries."""

    def rotate(self, queries: Tensor, angles: Tensor, norm: Norm | None) -> Tensor:
        """As `store` does, for a layer that reads another's keys and values."""

    def store_latent(self, keys: Tensor, angles: Tensor, kv_layer: KvLayer, norm: Norm) -> None:
        """Cache each row's latent, normed, and the rest of its key, rotated."""

    def attend(
        self,
        queries: Tensor,
        kv_layer: KvLayer,
        scoring: Scoring,
        *,
        sinks: Floats | None = None,
        turned: Tensor | None = None,
    ) -> Tensor:
        """Causal attention over the cache, or over its group's window.

        A head's sink is one more score, which has no value. Queries of a latent cache come with the
        parts that meet the rotated part of its keys, `turned`.
        """

    def top_k(
        self, scores: Tensor, count: int, biases: Floats | None, groups: ExpertGroups
    ) -> Tensor:
        """The columns of each row's highest scores, best first, or of sigmoid(scores) + biases."""

    def weigh(
        self, scores: Tensor, columns: Tensor, by_sigmoid: bool, renormalize: bool, scales: Floats
    ) -> Tensor:
        """The softmax or sigmoid of the scores at those columns, times the columns' scales.

        If they are renormalized, they add up to one before they are scaled.
        """

    def experts(
        self,
        x: Tensor,
        matrices: ExpertWeights,
        chosen: Tensor,
        weights: Tensor,
        norm: Norm | None,
        plus: Tensor | None,
    ) -> Tensor:
        """The weighted sum of each row's chosen experts of norm(x), + plus."""

    def recur(self, x: Tensor, layer: int, weights: Recurrence) -> Tensor:
        """The gated delta rule, which loads and saves states as the step's state plans say.

        A row of x is queries, keys and values, a gate for each value, and then each value head's
        beta (the strength of the update) and time step. The outputs are normed and gated.
        """

    def logit_rows(self, x: Tensor) -> Tensor:
        """The rows that need logits. It may have only those already."""


class Runner(Protocol):
    """A model with its KV cache."""

    arithmetic: str
    layout: Layout
    step_tokens: int  # The most in one batch.
    draws: bool  # Whether it chooses tokens itself, so that a step can follow one under way.

    def launch(self, batch: Batch) -> Callable[[], Outcome]:
        """Start a step. The function waits for its outcome, which the next step overwrites."""

    def draw(self, draws: Sequence[Draw]) -> None:
        """If it `draws`: choose a token from each row of logits, before any other launch.

        This is apart from `launch` since a draw may depend on the tokens of the step before.
        """

    def copy(self, source: Slot | None, target: Slot) -> None:
        """Without a source, fill the target with zeros."""

    def export(self, slots: Sequence[Slot], into: Bytes | None = None) -> Export:
        """A block or a state as it is stored, in memory from `Backend.host_memory` or its own."""

    def restore(self, slots: Sequence[Slot], data: memoryview) -> None:
        """Any thread may fill slots that no batch uses."""

    def release_memory(self) -> None:
        """Give back the memory of a cache that holds nothing."""


class Workspace(Protocol):
    """Where an encoder runs, a few operations at a time, with a cache of one layer."""

    rows: int  # The most in one batch. It is the same whatever the settings.

    def put(self, values: Floats) -> Array: ...

    def get(self, array: Array) -> Floats: ...

    def run(self, stage: Callable[..., Tensor], batch: Batch, *inputs: Array) -> Array:
        """`stage` takes the `Ops`, and then a tensor for each of the inputs."""


class Backend(Protocol):
    device_name: str  # As --device has it.
    step_tokens: int  # What its runner will have.
    workspace_rows: int  # And its workspaces.
    backlog_bytes: int  # The most that may be queued for writing to the disk or Valkey.

    @property
    def arithmetic(self) -> str:
        """Two backends with the same name here compute the same bits."""

    def matrix(
        self,
        weights: Sequence[Weight],
        bias: Floats | None = None,
        gate: Activation | None = None,
        norm: Norm | None = None,
    ) -> Matrix:
        """Stack the weights' rows. With a gate, it yields gate(first half) * second half.

        If every product with it will have one norm, naming that here may make it round less.
        """

    def matrices(
        self, members: Sequence[Stack], gate: Activation | None = None, norm: Norm | None = None
    ) -> Matrices:
        """Each as `matrix` would make it."""

    def adapters(self, inputs: int, widths: Sequence[int]) -> Adapters:
        """For a product that stacks weights with so many outputs each."""

    def layout(self, shape: CacheShape) -> Layout:
        """The cache's sizes."""

    def prepare(self, forward: Callable[[Ops], Tensor], shape: CacheShape) -> None:
        """Once the weights are read, and before the cache is sized: check and tune the kernels."""

    def cache_budget(self, utilization: float | None, share: float) -> int:
        """Bytes for the KV cache, given the part of memory for it and the weights together.

        Without that, it has a default size, for a process that has `share` of the machine.
        """

    def host_memory(self, size: int) -> Bytes | None:
        """Memory beyond the device's own, if there is such a thing."""

    def compile(
        self, forward: Callable[[Ops], Tensor], shape: CacheShape, blocks: int, context: int
    ) -> Runner: ...

    def workspace(self, shape: KvShape, blocks: int, block_size: int) -> Workspace:
        """Its cache is never in eight bits."""
