"""Matrix products, with the bias, gate or residual after.

An output adds up its inputs from first to last in one accumulator, whatever the tile. The weights
are the product's left side and at least 64 tall, so one row and a thousand use the same kind of
tensor-core instruction.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from reprise.backends.cuda.kernels.activations import activate
from reprise.backends.cuda.kernels.dot import dot

DEPTH = 64  # Inputs in one round.


class Tile(NamedTuple):
    outputs: int
    rows: int
    warps: int
    stages: int


def choose_tile(rows: int, gated: bool, width: int, shared_bytes: int) -> Tile:
    """`width` is the bytes of a number. Few rows wait on memory, so they load far ahead."""
    if width == 4:
        return Tile(64, 64, 4, 1)
    if rows <= 16:
        tile = Tile(64, 16, 4, 10)
    elif rows <= 256:
        tile = Tile(64, 64, 4, 6)
    else:
        tile = Tile(128, 128 if gated or rows <= 1024 else 256, 8, 4)
    stage_bytes = (tile.outputs * (1 + gated) + tile.rows) * DEPTH * width
    # Two narrow programs share a multiprocessor.
    room = shared_bytes // 2 if tile.warps == 4 else shared_bytes
    return tile._replace(stages=max(2, min(tile.stages, room // stage_bytes)))


@triton.jit
def linear(
    count: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    plus: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Programs that run together take the same weights, so those are read from memory once."""
    rows = tl.load(count)
    first = tl.program_id(0) * TILE_ROWS
    if first < rows:
        row = (first + tl.arange(0, TILE_ROWS)).to(tl.int64)
        output = (tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)).to(tl.int64)
        column = tl.arange(0, DEPTH)
        # Past the edge, the last row or output is computed again, which needs no mask.
        neuron = tl.minimum(output, OUTPUTS - 1)[:, None]
        right = x + tl.minimum(row, rows - 1)[None, :] * INPUTS + column[:, None]
        left = weights + neuron * INPUTS + column[None, :]
        ups = weights + (neuron + OUTPUTS) * INPUTS + column[None, :]
        y = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)
        up = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)
        for done in range(0, INPUTS, DEPTH):
            inside = (column < INPUTS - done) | (INPUTS % DEPTH == 0)
            inputs = tl.load(right + done, inside[:, None], 0)
            y = dot(tl.load(left + done, inside[None, :], 0), inputs, y)
            if GATE is not None:
                up = dot(tl.load(ups + done, inside[None, :], 0), inputs, up)
        if bias is not None:
            y += tl.load(bias + neuron)
            if GATE is not None:
                up += tl.load(bias + OUTPUTS + neuron)
        if GATE is not None:
            y = activate(y, GATE) * up
        corner = first.to(tl.int64) * OUTPUTS
        at = tl.arange(0, TILE_ROWS)[None, :] * OUTPUTS + output.to(tl.int32)[:, None]
        real = (row < rows)[None, :] & ((output < OUTPUTS) | (OUTPUTS % TILE_OUTPUTS == 0))[:, None]
        if plus is not None:
            y += tl.load(plus + corner + at, real, 0)
        tl.store(out + corner + at, y, real)
