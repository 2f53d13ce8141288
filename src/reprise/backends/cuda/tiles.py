"""The variants of the two kernels that have any, and which of them a step uses.

`split_inputs` and `keys_at_once` are part of the arithmetic. No tile is: see check/.
"""

from bisect import bisect_left
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from triton import cdiv

from reprise.backends.base import KvShape
from reprise.backends.cuda.device import Device
from reprise.backends.cuda.kernels import attention, linear
from reprise.backends.cuda.kernels.pages import padded
from reprise.backends.cuda.kernels.weights import Format

# A product has a tile for steps of up to so many rows, and the last of them for any more.
BATCH_SIZES = (16, 64, 256, 1024, 4096)
PROGRAMS = 288  # Splits make up to so many of 64 outputs each: two for each multiprocessor.
SPLIT_UNIT = 256  # Inputs.
_MOST_SPLITS = 8

# The first is the one that the others must equal, and that every GPU has room for.
_DENSE = (
    linear.Tile(64, 64, 64, 4, 4),
    linear.Tile(64, 16, 64, 4, 8, spreads=True),
    linear.Tile(64, 16, 128, 4, 4, spreads=True),
    linear.Tile(64, 64, 64, 4, 6, spreads=True),
    linear.Tile(128, 128, 64, 8, 3),
    linear.Tile(128, 256, 64, 8, 4),
)
_QUANTIZED = (
    linear.Tile(64, 64, 64, 4, 3),
    linear.Tile(64, 16, 128, 4, 4, spreads=True),
    linear.Tile(64, 16, 64, 4, 6, spreads=True),
    linear.Tile(64, 64, 64, 4, 4, spreads=True),
    linear.Tile(64, 128, 64, 8, 3),
    linear.Tile(128, 128, 64, 8, 3),
    linear.Tile(128, 256, 64, 8, 3),
)
_FLOAT32 = (linear.Tile(64, 16, 64, 4, 1), linear.Tile(64, 16, 64, 4, 1, spreads=True))


def split_inputs(outputs: int, inputs: int) -> int:
    units = cdiv(inputs, SPLIT_UNIT)
    splits = max(1, min(PROGRAMS // cdiv(outputs, 64), units // 2, _MOST_SPLITS))
    return int(cdiv(units, splits) * SPLIT_UNIT)


def register_limit(device: Device) -> int | None:
    """Unless it is told the limit, the assembler may spill to stay far below it."""
    return None if device.generation == "sm90" else 255


def product_tiles(device: Device, parts: list[tuple[linear.Shape, Format]]) -> list[linear.Tile]:
    """Those that suit all these parts, and that the GPU has room for."""
    is_split = any(shape.splits > 1 for shape, _ in parts)
    is_plain = not is_split and all(shape.members == 1 for shape, _ in parts)
    is_dense = all(format.coding == "dense" for _, format in parts)
    tiles = _FLOAT32 if device.multiplies_float32 else _DENSE if is_dense else _QUANTIZED

    # A thread's registers hold 128 sums, if it needs few for anything else. Before Hopper, both
    # sides of a product pass through them, which leaves less room for unpacking.
    is_tight = not is_dense and device.generation.startswith("sm8")
    most_sums = (128 if is_plain else 64) // (2 if is_tight else 1)

    def fits(tile: linear.Tile) -> bool:
        sums = tile.outputs * tile.rows // (32 * tile.warps)
        staged = 2 * (tile.outputs + tile.rows) * tile.depth * tile.stages
        has_room = sums <= most_sums and staged <= device.shared_bytes
        return has_room and not SPLIT_UNIT % tile.depth

    own = (replace(tile, spreads=tile.spreads and is_split) for tile in tiles if fits(tile))
    return list(dict.fromkeys(own))


def keys_at_once(device: Device, group: KvShape, dtype: torch.dtype) -> int:
    """As many as leave registers for the rest.

    Queries and scores need a second copy there, except on Hopper, and so do keys that are widened.
    """
    size = padded(group.head_dim) * (4 if device.multiplies_float32 else 2)
    copies = (1 if device.generation == "sm90" else 2) * (2 if dtype == torch.int8 else 1)
    return max(16, min(64, 16384 // size) // copies)


def attention_tiles(device: Device, group: KvShape, dtype: torch.dtype) -> list[attention.Tile]:
    """The first is the widest, and the one that the others must equal.

    A key's address must be loaded before the key, so looking two tiles ahead takes five stages.
    None spills registers, but for a few in two-way attention on other GPUs than Hopper.
    """
    dim, is_hopper = padded(group.head_dim), device.generation == "sm90"
    if device.multiplies_float32 or dim > 256:
        return [attention.Tile(16, 8, 2)]
    if dim == 256:
        return [attention.Tile(64 if is_hopper else 32, 8, 3), attention.Tile(16, 4, 5)]
    if is_hopper:
        return [attention.Tile(128, 8, 5), attention.Tile(64, 4, 5), attention.Tile(16, 4, 5)]
    return [attention.Tile(128, 8, 5), attention.Tile(16, 4, 5)]


class AttentionTiles(NamedTuple):
    wide: attention.Tile
    narrow: attention.Tile  # For tasks with few enough rows.


@dataclass
class Tuning:
    """The tile of each product, by its name and batch size, and those of each group of layers.

    Whatever it does not list gets the tile that suits its size, unchecked. A decoder's lists all.
    """

    products: dict[str, list[linear.Tile]] = field(default_factory=dict)
    attention: dict[str, AttentionTiles] = field(default_factory=dict)

    def of_product(self, name: str, rows: int, tiles: list[linear.Tile]) -> linear.Tile:
        if name in self.products:
            return self.products[name][bisect_left(BATCH_SIZES[:-1], rows)]
        return min(tiles, key=lambda tile: (cdiv(rows, tile.rows), tile.rows))

    def of_attention(self, device: Device, group: KvShape, dtype: torch.dtype) -> AttentionTiles:
        tiles = attention_tiles(device, group, dtype)
        return self.attention.get(str(group)) or AttentionTiles(tiles[0], tiles[-1])
