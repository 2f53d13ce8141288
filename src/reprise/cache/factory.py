"""The pool that suits a model and a policy."""

from reprise.cache.density import HitDensity
from reprise.cache.layout import Layout
from reprise.cache.pool import BlockPool
from reprise.cache.states import StatePool
from reprise.cache.windows import WindowPool

HISTORY_PER_BLOCK = 32
_HISTORY_SHARE = 0.02  # Of the pool's memory, for remembering what was evicted.
RECORD_BYTES = 500  # At most, for each evicted block that is remembered.


def new_pool(
    policy: str,
    blocks: int,
    layout: Layout | None = None,
    block_size: int = 16,
    tiered: bool = False,
) -> BlockPool:
    """Of so many whole blocks."""
    history = HISTORY_PER_BLOCK * blocks
    if layout:
        history = min(history, int(_HISTORY_SHARE * layout.whole / RECORD_BYTES * blocks))
    order = None if policy == "lru" else HitDensity(history)
    if layout and layout.state:
        return StatePool(blocks, order, layout, block_size, tiered)
    if layout and layout.window_block:
        return WindowPool(blocks, order, layout, block_size)
    return BlockPool(blocks, order)
