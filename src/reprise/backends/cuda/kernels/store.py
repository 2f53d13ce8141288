"""Rotating heads, and caching them. A layer's share of a block is [head][token][dim]."""

import triton
import triton.language as tl


@triton.jit
def _rotated(
    heads: tl.tensor,
    real: tl.tensor,
    gain: tl.tensor,
    epsilon: float,
    angles: tl.tensor,
    pair: tl.tensor,
    HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The two halves of each head, normed and rotated."""
    x, y = tl.load(heads + pair, real, 0), tl.load(heads + HALF + pair, real, 0)
    if gain is not None:
        factor = tl.rsqrt(tl.sum(x * x + y * y, 1, keep_dims=True) / (2 * HALF) + epsilon)
        x *= factor * tl.load(gain + pair, pair < HALF, 0)
        y *= factor * tl.load(gain + HALF + pair, pair < HALF, 0)
    cos, sin = tl.load(angles + pair, pair < HALF, 0), tl.load(angles + HALF + pair, pair < HALF, 0)
    return x * cos - y * sin, y * cos + x * sin


@triton.jit
def rotate(
    count: tl.tensor,
    queries: tl.tensor,
    angles: tl.tensor,
    gain: tl.tensor,
    epsilon: float,
    out: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(count):
        HALF: tl.constexpr = DIM // 2
        pair, head = tl.arange(0, PADDED_DIM // 2)[None, :], tl.arange(0, PADDED_HEADS)[:, None]
        at, real = (row * HEADS + head) * DIM, (head < HEADS) & (pair < HALF)
        x, y = _rotated(queries + at, real, gain, epsilon, angles + row * DIM, pair, HALF)
        tl.store(out + at + pair, x, real)
        tl.store(out + at + HALF + pair, y, real)


@triton.jit
def store(
    count: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    qkv: tl.tensor,
    angles: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    value_gain: tl.tensor,
    epsilon: float,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """A program takes one KV head of one token, with its group of query heads."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if row < tl.load(count):
        HALF: tl.constexpr = DIM // 2
        pair, member = tl.arange(0, PADDED_DIM // 2)[None, :], tl.arange(0, PADDED_GROUP)[:, None]
        own, turn = qkv + row * HEADS * (GROUP + 2) * DIM, angles + row * DIM

        at, real = (head * GROUP + member) * DIM, (member < GROUP) & (pair < HALF)
        x, y = _rotated(own + at, real, query_gain, epsilon, turn, pair, HALF)
        query = queries + row * HEADS * GROUP * DIM + at + pair
        tl.store(query, x, real)
        tl.store(query + HALF, y, real)

        position = tl.load(positions + row)
        block = tl.load(tables + tl.load(table_starts + row) + position // BLOCK_SIZE)
        slot = block.to(tl.int64) * BLOCK_STRIDE + (head * BLOCK_SIZE + position % BLOCK_SIZE) * DIM
        column = tl.arange(0, PADDED_DIM)
        value = tl.load(own + (HEADS * (GROUP + 1) + head) * DIM + column, column < DIM, 0)
        if value_gain is not None:
            value *= tl.rsqrt(tl.sum(value * value) / DIM + epsilon)
            value *= tl.load(value_gain + column, column < DIM, 0)
        # Earlier rows multiply this value by zero, so it must be finite. The key becomes NaN
        # instead, which spoils only the rows that really attend to it.
        finite = tl.sum(value * value) < float("inf")
        tl.store(values + slot + column, tl.where(finite, value, 0), column < DIM)
        key = own + (HEADS * GROUP + head) * DIM
        x, y = _rotated(key, pair < HALF, key_gain, epsilon, turn, pair, HALF)
        tl.store(keys + slot + pair, tl.where(finite, x, float("nan")), pair < HALF)
        tl.store(keys + slot + HALF + pair, y, pair < HALF)
