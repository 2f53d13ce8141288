"""Kernels that give one program to each row: lookups, norms and angles."""

import triton
import triton.language as tl


@triton.jit
def embed(
    count: tl.tensor,
    tokens: tl.tensor,
    drawn: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    if row < tl.load(count):
        token = tl.load(tokens + row)
        if token < 0:
            # A draw that failed is negative. Its request fails too, and this row is ignored.
            token = tl.maximum(tl.load(drawn - 1 - token), 0)
        x = tl.load(table + token.to(tl.int64) * WIDTH + column, column < WIDTH)
        tl.store(out + row * WIDTH + column, x, column < WIDTH)


@triton.jit
def select(
    count: tl.tensor,
    rows: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    if row < tl.load(count):
        chosen = tl.load(x + tl.load(rows + row).to(tl.int64) * WIDTH + column, column < WIDTH)
        tl.store(out + row * WIDTH + column, chosen, column < WIDTH)


@triton.jit
def norm(
    count: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    epsilon: float,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    if row < tl.load(count):
        values = tl.load(x + row * WIDTH + column, column < WIDTH, 0)
        values *= tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
        values *= tl.load(gain + column, column < WIDTH, 0)
        tl.store(out + row * WIDTH + column, values, column < WIDTH)


@triton.jit
def angles(
    count: tl.tensor,
    positions: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    HALF: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """A row is HALF cosines, then as many sines."""
    row, pair = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    if row < tl.load(count):
        position = tl.load(positions + row).to(tl.float32)
        angle = position * tl.load(frequencies + pair, pair < HALF, 0)
        tl.store(out + 2 * row * HALF + pair, tl.cos(angle), pair < HALF)
        tl.store(out + (2 * row + 1) * HALF + pair, tl.sin(angle), pair < HALF)
