from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Indices = NDArray[np.int32]
_Memory = NDArray[np.uint8]

def instruction_sets() -> list[str]: ...

class Precision(Enum):
    float32 = 0
    half = 1
    int8 = 2

class Device:
    def __init__(self, instruction_set: str, precision: Precision, threads: int, /) -> None: ...
    def block_bytes(self, block_size: int, layers: int, heads: int, head_dim: int, /) -> int: ...
    def spin(self, rounds: int, /) -> int: ...
    def read(self, memory: _Memory, /) -> None: ...

class Matrix:
    inputs: int
    outputs: int
    def __init__(
        self,
        device: Device,
        sources: Sequence[NDArray[Any]],
        bias: _Floats | None,
        gated: bool,
        allocate: Callable[[int], _Memory],
    ) -> None: ...

class Cache:
    def __init__(
        self,
        device: Device,
        memory: _Memory,
        block_size: int,
        layers: int,
        heads: int,
        head_dim: int,
    ) -> None: ...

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
        scored: bool,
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
    ) -> None: ...
    def attend(
        self, cache: Cache, layer: int, window: int, queries: _Floats, out: _Floats, scored: bool
    ) -> None: ...
    def select(self, x: _Floats, out: _Floats) -> None: ...
    def run(
        self,
        tokens: _Indices,
        starts: _Indices,
        counts: _Indices,
        scored: _Indices,
        table_sizes: _Indices,
        tables: _Indices,
        /,
    ) -> None: ...
