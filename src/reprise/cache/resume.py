"""Where each kind of layer can resume. The pool and the fleet's router both go by these rules.

Full attention can resume after any cached token, so it needs no rule. Each rule is told whether
its group `has` what it keeps for a block, given that block's depth in the prompt.
"""

from collections.abc import Callable
from typing import NamedTuple

from reprise.cache.layout import Layout


class WindowRule(NamedTuple):
    """Sliding-window layers need their keys and values of the window before the position."""

    window: int
    block_size: int

    def needs(self, position: int) -> range:
        """The whole blocks that any token of the position's block attends to."""
        blocks = position // self.block_size
        return range(max(0, blocks * self.block_size - self.window + 1) // self.block_size, blocks)

    def last_resumable(self, position: int, has: Callable[[int], bool]) -> int:
        depth = (position - 1) // self.block_size
        while depth >= self.needs(position).start:
            if not has(depth):
                position = depth * self.block_size
            depth -= 1
        return position


class StateRule(NamedTuple):
    """Recurrent layers need a saved state. A block has those at its end or within the next."""

    block_size: int

    def needs(self, position: int) -> range:
        blocks = position // self.block_size
        return range(max(0, blocks - 1), blocks)

    def last_resumable(self, position: int, has: Callable[[int], bool]) -> int:
        """An upper bound, which is right to the block."""
        blocks = position // self.block_size
        while blocks and not has(blocks - 1):
            blocks -= 1
        return min(position, (blocks + 1) * self.block_size - 1)


Rule = WindowRule | StateRule


def resume_rules(layout: Layout, block_size: int) -> list[Rule]:
    rules: list[Rule] = [WindowRule(layout.window, block_size)] if layout.window_block else []
    return [*rules, StateRule(block_size)] if layout.state else rules
