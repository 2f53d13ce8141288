"""Where a replica of a hybrid model can resume, to the block, by the flags on its marks."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from reprise.cache.layout import Layout


def flag(mark: int) -> int:
    """Stands for a state within the next block or, with sliding layers, for a lost window."""
    return ~mark


@dataclass(frozen=True)
class Resumption:
    layout: Layout
    block_size: int

    def blocks(self, marks: Sequence[int], held: Container[int], promised: Container[int]) -> int:
        """How many of these cached blocks a hit can have. A promised flag is no obstacle."""
        blocks = len(marks)
        for depth in reversed(range(blocks)):
            if depth not in self.needs(blocks * self.block_size):
                break
            own = flag(marks[depth])
            lacking = own not in held if self.layout.state else own in held
            if lacking and own not in promised:
                blocks = depth
        return blocks

    def needs(self, position: int) -> range:
        """The blocks whose flags decide whether a hit can end here."""
        size, blocks = self.block_size, position // self.block_size
        first = blocks - 1 if self.layout.state else (position - self.layout.window + 1) // size
        return range(max(0, first), blocks)
