from collections.abc import Callable, Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Indices = NDArray[np.int32]
_Memory = NDArray[np.uint8]

def instruction_sets() -> list[str]: ...

class MatrixFormat(Enum):
    float32 = 0
    half = 1
    int8 = 2

class KvFormat(Enum):
    float32 = 0
    half = 1

class Encoding(Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2

class Activation(Enum):
    silu = 0
    gelu = 1
    sigmoid = 2

class DeltaShape:
    def __init__(
        self, key_heads: int, value_heads: int, key_dim: int, value_dim: int, taps: int, /
    ) -> None: ...

class Device:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    def block_bytes(
        self, format: KvFormat, block_size: int, layers: int, heads: int, head_dim: int, /
    ) -> int: ...
    def spin(self, format: MatrixFormat, rounds: int, /) -> int: ...
    def read(self, memory: _Memory, /) -> None: ...

class Matrix:
    inputs: int
    outputs: int
    def __init__(
        self,
        device: Device,
        format: MatrixFormat,
        sources: Sequence[tuple[Encoding, _Memory]],
        bias: _Floats | None,
        gated: bool,
        allocate: Callable[[int], _Memory],
    ) -> None: ...

class Cache:
    def __init__(
        self,
        device: Device,
        format: KvFormat,
        memory: _Memory,
        group: int,
        block_size: int,
        layers: int,
        heads: int,
        head_dim: int,
    ) -> None: ...

class States:
    def __init__(self, memory: _Memory, layers: int, shape: DeltaShape) -> None: ...
    @staticmethod
    def slot_bytes(layers: int, shape: DeltaShape, /) -> int: ...

class Program:
    seconds: dict[str, float]
    def __init__(self, device: Device, /) -> None: ...
    def embed(self, table: Matrix, out: _Floats) -> None: ...
    def angles(self, frequencies: _Floats, out: _Floats) -> None: ...
    def linear(
        self,
        matrix: Matrix,
        x: _Floats,
        gain: _Floats | None,
        epsilon: float,
        residual: _Floats | None,
        out: _Floats,
        logit_rows: bool,
        activation: Activation = ...,
    ) -> None: ...
    def combine(
        self,
        x: _Floats,
        gain: _Floats | None,
        epsilon: float,
        gate: _Floats | None,
        activation: Activation,
        residual: _Floats | None,
        scale: float,
        cap: float,
        out: _Floats,
        logit_rows: bool,
    ) -> None: ...
    def top_k(self, scores: _Floats, out: _Floats, logit_rows: bool) -> None: ...
    def softmax(
        self,
        scores: _Floats,
        columns: _Floats,
        among: _Floats | None,
        scales: _Floats,
        out: _Floats,
        logit_rows: bool,
    ) -> None: ...
    def experts(
        self,
        gate_ups: Sequence[Matrix],
        downs: Sequence[Matrix],
        activation: Activation,
        x: _Floats,
        gain: _Floats | None,
        epsilon: float,
        chosen: _Floats,
        weights: _Floats,
        residual: _Floats | None,
        out: _Floats,
        logit_rows: bool,
    ) -> None: ...
    def recur(
        self,
        states: States,
        layer: int,
        x: _Floats,
        filter: _Floats,
        rates: _Floats,
        step_bias: _Floats,
        gain: _Floats,
        epsilon: float,
        out: _Floats,
    ) -> None: ...
    def rotate(
        self,
        queries: _Floats,
        angles: _Floats,
        gain: _Floats | None,
        epsilon: float,
        out: _Floats,
        logit_rows: bool,
    ) -> None: ...
    def store(
        self,
        cache: Cache,
        layer: int,
        qkv: _Floats,
        angles: _Floats,
        query_gain: _Floats | None,
        key_gain: _Floats | None,
        epsilon: float,
        out: _Floats,
        value_gain: _Floats | None = None,
    ) -> None: ...
    def attend(
        self,
        cache: Cache,
        layer: int,
        window: int,
        queries: _Floats,
        out: _Floats,
        logit_rows: bool,
    ) -> None: ...
    def select(self, x: _Floats, out: _Floats) -> None: ...
    def run(
        self,
        tokens: _Indices,
        starts: _Indices,
        counts: _Indices,
        num_logits: _Indices,
        table_sizes: _Indices,
        tables: _Indices,  # A row for each group of attention layers.
        state_plans: _Indices | None = None,
    ) -> None: ...
