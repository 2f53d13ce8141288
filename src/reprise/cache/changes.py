"""What a pool reports as its contents change. The fleet's router and KV events follow these."""

from typing import NamedTuple


class BlockChange(NamedTuple):
    """A block, full or not, has entered the cache or left it."""

    label: bytes
    cached: bool


class StateChange(NamedTuple):
    """Whether a recurrent state is now saved at the end of this block, or within the next."""

    key: bytes
    saved: bool


class WindowChange(NamedTuple):
    """Whether this block is now cached without the keys and values of its sliding layers."""

    key: bytes
    dropped: bool


Change = BlockChange | StateChange | WindowChange
