"""Paged attention.

Keys are cut into segments at fixed positions. Each segment gets a softmax of its own, and the
segments are merged from first to last. One program may do all that for a tile of prefill
rows. Or each segment of a long decode has a program, and `gather` does the merging. Either way the
same code does the same sums, and a key that a row may not see adds an exact zero. So the tiles and
segments before a window can be skipped.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from reprise.backends.cuda.kernels.dot import dot

# Below every score, but finite, so that a softmax over no keys is empty and not NaN.
_NOTHING = tl.constexpr(-1e30)


class Tile(NamedTuple):
    queries: int
    keys: int
    stages: int


def choose_tile(group: int, padded_dim: int, width: int, shared_bytes: int) -> Tile:
    """One for all steps of a group of layers, since it decides the order of a row's sums."""
    queries, keys = (128, 64) if width == 2 and padded_dim <= 128 else (64, 32)
    if padded_dim * width > 512:
        queries, keys = 16, 16
    # A key's address must be loaded before the key, so looking two tiles ahead takes five stages.
    roomy = (queries + 6 * keys) * padded_dim * width + 4096 < shared_bytes
    return Tile(max(queries, triton.next_power_of_2(group)), keys, 5 if roomy else 2)


@triton.jit
def _empty(ROWS: tl.constexpr, PADDED_DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A softmax is its highest score, the total of its weights, and its weighted sum of values."""
    total = tl.zeros((ROWS,), tl.float32)
    return total + _NOTHING, total, tl.zeros((ROWS, PADDED_DIM), tl.float32)


@triton.jit
def _merge(
    peak: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    next_peak: tl.tensor,
    next_total: tl.tensor,
    next_weighted: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    highest = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - highest), tl.exp2(next_peak - highest)
    return (
        highest,
        total * old + next_total * new,
        weighted * old[:, None] + next_weighted * new[:, None],
    )


@triton.jit
def _earliest(position: tl.tensor, window: int) -> tl.tensor:
    """The first key that a row attends to."""
    return tl.maximum(position - window + 1, 0)


@triton.jit
def attend(
    task_count: tl.tensor,
    tasks: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    first_parts: tl.tensor,
    tables: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    window: int,
    scale: float,
    part_sums: tl.tensor,
    part_weighteds: tl.tensor,
    out: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SEGMENT: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A task is a first row, a number of rows, and the one segment for them or -1 for all."""
    head, lane, column = tl.program_id(1), tl.arange(0, QUERIES), tl.arange(0, PADDED_DIM)
    inside = (column < DIM)[None, :]
    for task in range(tl.program_id(0), tl.load(task_count), tl.num_programs(0)):
        first, rows = tl.load(tasks + 3 * task), tl.load(tasks + 3 * task + 1)
        segment = tl.load(tasks + 3 * task + 2)
        row, real = first + tl.minimum(lane // GROUP, rows - 1), lane // GROUP < rows
        query_head = head * GROUP + lane % GROUP
        at = (row.to(tl.int64) * HEADS * GROUP + query_head)[:, None] * DIM + column[None, :]
        query, last = tl.load(queries + at, inside, 0), tl.load(positions + row)
        table = tables + tl.load(table_starts + first)
        begin, end = _earliest(tl.min(last), window) // KEYS * KEYS, tl.max(last) + 1
        if segment >= 0:
            begin = tl.maximum(begin, segment * SEGMENT)
            end = tl.minimum(end, (segment + 1) * SEGMENT)

        peak, total, weighted = _empty(QUERIES, PADDED_DIM)
        for base in range(begin // SEGMENT * SEGMENT, end, SEGMENT):
            segment_peak, segment_total, segment_weighted = _empty(QUERIES, PADDED_DIM)
            for start in range(tl.maximum(base, begin), tl.minimum(base + SEGMENT, end), KEYS):
                # Slots past the end hold anything, so the last key stands in for them.
                key = start + tl.arange(0, KEYS)
                held = tl.minimum(key, end - 1)
                slot = tl.load(table + held // BLOCK_SIZE).to(tl.int64) * BLOCK_STRIDE
                slot += (head * BLOCK_SIZE + held % BLOCK_SIZE) * DIM
                page = slot[:, None] + column[None, :]
                scores = dot(
                    query, tl.load(keys + page, inside, 0).T, tl.zeros((QUERIES, KEYS), tl.float32)
                )
                age = last[:, None] - key[None, :]
                scores = tl.where((age >= 0) & (age < window), scores * scale, -float("inf"))
                highest = tl.maximum(segment_peak, tl.max(scores, 1))
                weights, decay = tl.exp2(scores - highest[:, None]), tl.exp2(segment_peak - highest)
                segment_peak, segment_total = highest, segment_total * decay + tl.sum(weights, 1)
                seen = tl.load(values + page, inside, 0)
                segment_weighted = dot(
                    weights.to(seen.dtype), seen, segment_weighted * decay[:, None]
                )
            peak, total, weighted = _merge(
                peak, total, weighted, segment_peak, segment_total, segment_weighted
            )

        if segment < 0:
            tl.store(out + at, weighted / total[:, None], real[:, None] & inside)
        else:
            nth = segment - _earliest(last, window) // SEGMENT
            part = (tl.load(first_parts + row) + nth) * HEADS * GROUP + query_head
            tl.store(part_sums + 2 * part, peak, real)
            tl.store(part_sums + 2 * part + 1, total, real)
            where = part.to(tl.int64)[:, None] * DIM + column[None, :]
            tl.store(part_weighteds + where, weighted, real[:, None] & inside)


@triton.jit
def gather(
    count: tl.tensor,
    positions: tl.tensor,
    first_parts: tl.tensor,
    window: int,
    part_sums: tl.tensor,
    part_weighteds: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> None:
    """Merge the segments of each row that was split."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    first = tl.load(first_parts + row, row < tl.load(count), -1)
    if first >= 0:
        member, column = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_DIM)[None, :]
        query_head = head * GROUP + tl.minimum(member, GROUP - 1)
        peak, total, weighted = _empty(PADDED_GROUP, PADDED_DIM)
        position = tl.load(positions + row)
        segments = position // SEGMENT + 1 - _earliest(position, window) // SEGMENT
        for nth in tl.range(segments, num_stages=4):
            part = (first + nth).to(tl.int64) * HEADS * GROUP + query_head
            segment_peak, segment_total = (
                tl.load(part_sums + 2 * part),
                tl.load(part_sums + 2 * part + 1),
            )
            segment_weighted = tl.load(
                part_weighteds + part[:, None] * DIM + column, column < DIM, 0
            )
            peak, total, weighted = _merge(
                peak, total, weighted, segment_peak, segment_total, segment_weighted
            )
        at = (row * HEADS * GROUP + query_head)[:, None] * DIM + column
        tl.store(out + at, weighted / total[:, None], (member < GROUP)[:, None] & (column < DIM))
