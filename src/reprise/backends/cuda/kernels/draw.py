"""Choosing a token from a row of logits, by the rules of engine/sampling.py, without sorting."""

import triton
import triton.language as tl

from reprise.backends.base import NONE_ALLOWED, NOT_FINITE

_NONE_ALLOWED, _NOT_FINITE = tl.constexpr(NONE_ALLOWED), tl.constexpr(NOT_FINITE)


@triton.jit
def _chunk(row: tl.tensor, start: int, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    token = start + tl.arange(0, CHUNK)
    return tl.load(row + token, token < WIDTH, -float("inf"))


@triton.jit
def _mass(
    row: tl.tensor,
    floor: float,
    peak: float,
    inverse_temperature: float,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    masses = tl.zeros((CHUNK,), tl.float32)
    for start in range(0, WIDTH, CHUNK):
        x = _chunk(row, start, WIDTH, CHUNK)
        masses += tl.where(x >= floor, tl.exp((x - peak) * inverse_temperature), 0)
    return tl.sum(masses)


@triton.jit
def _raise_floor(
    row: tl.tensor,
    floor: float,
    peak: float,
    inverse_temperature: float,
    goal: float,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """The highest logit from which on the mass is still `goal`.

    With an inverse temperature of 0, the mass is the number of tokens.
    It bisects, and moves each bound on to a logit that exists, so few rounds are needed.
    """
    ceiling = peak
    while floor < ceiling:
        middle = (floor + ceiling) / 2
        middle = tl.where(middle < ceiling, middle, floor)
        masses = tl.zeros((CHUNK,), tl.float32)
        above, below = masses + ceiling, masses + floor
        for start in range(0, WIDTH, CHUNK):
            x = _chunk(row, start, WIDTH, CHUNK)
            masses += tl.where(
                x > middle, tl.exp((tl.maximum(x, middle) - peak) * inverse_temperature), 0
            )
            above = tl.where(x > middle, tl.minimum(above, x), above)
            below = tl.where(x > middle, below, tl.maximum(below, x))
        if tl.sum(masses) >= goal:
            floor = tl.min(above)
        else:
            ceiling = tl.max(below)
    return floor


@triton.jit
def draw(
    logits: tl.tensor,
    rules: tl.tensor,
    drawn: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A row's rule is the first five fields of a `Draw`. It may fail: see `NONE_ALLOWED`."""
    index = tl.program_id(0).to(tl.int64)
    row, rule, lane = logits + index * WIDTH, rules + 5 * index, tl.arange(0, CHUNK)
    peaks, leaders = tl.full((CHUNK,), -float("inf"), tl.float32), lane
    for start in range(0, WIDTH, CHUNK):
        x = _chunk(row, start, WIDTH, CHUNK)
        x = tl.where(x == x, x, float("inf"))
        peaks, leaders = tl.maximum(peaks, x), tl.where(x > peaks, start + lane, leaders)
    peak = tl.max(peaks)
    token, temperature = tl.min(tl.where(peaks == peak, leaders, WIDTH)), tl.load(rule)
    if tl.abs(peak) == float("inf"):
        token = tl.where(peak < 0, _NONE_ALLOWED, _NOT_FINITE)
    elif temperature > 0:
        inverse_temperature, floor = 1 / temperature, peak - tl.load(rule + 1)
        top_k, top_p = tl.load(rule + 2), tl.load(rule + 3)
        if top_k > 0:
            floor = _raise_floor(row, floor, peak, 0.0, top_k, WIDTH, CHUNK)
        if top_p < 1:
            goal = top_p * _mass(row, floor, peak, inverse_temperature, WIDTH, CHUNK)
            floor = _raise_floor(row, floor, peak, inverse_temperature, goal, WIDTH, CHUNK)
        left = tl.load(rule + 4) * _mass(row, floor, peak, inverse_temperature, WIDTH, CHUNK)
        # The last token whose share begins before the chance.
        for start in range(0, WIDTH, CHUNK):
            if left >= 0:
                x = _chunk(row, start, WIDTH, CHUNK)
                weights = tl.where(x >= floor, tl.exp((x - peak) * inverse_temperature), 0)
                begun = (x >= floor) & (tl.cumsum(weights) - weights <= left)
                last = tl.max(tl.where(begun, start + lane, -1))
                token = tl.where(last < 0, token, last)
                left -= tl.sum(weights)
    tl.store(drawn + index, token)
