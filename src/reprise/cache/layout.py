"""How many bytes each group of a model's layers keeps, and how the groups share one buffer."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Layout:
    """A group that the model lacks has 0 bytes. The request log stores these fields by name."""

    block: int  # One block's keys and values in the full-attention layers.
    window_block: int = 0  # The same in the sliding-window layers.
    window: int = 0  # In tokens.
    state: int = 0  # One state of the recurrent layers.

    @property
    def whole(self) -> int:
        """The bytes of a block in all attention layers. A pool's capacity is counted in these."""
        return self.block + self.window_block

    @property
    def least(self) -> int:
        """What a block is charged once its window is dropped. Never 0, so block ids are bounded."""
        return max(self.block, self.whole // 16)

    @property
    def resumes_anywhere(self) -> bool:
        """Whether a hit can end at any cached token. If not, resume points must be chosen."""
        return not (self.window_block or self.state)

    @property
    def can_rewind(self) -> bool:
        """Whether computed tokens can be taken back, without a state that was saved for that."""
        return not self.state

    @property
    def pin_overhead(self) -> int:
        """What a pin keeps besides its blocks, in blocks."""
        return -(-2 * self.state // self.whole)

    def slots(self, blocks: int) -> list[range]:
        """For each group, the address of each of its slots in a buffer of so many whole blocks.

        The groups' slots overlap. The first group's are aligned with the buffer's start, and the
        others' with its end, so that two groups can fill it to the last byte. See slots.py.
        """
        total, sizes = blocks * self.whole, (self.block, self.window_block, self.state)
        return [
            range(total % size if group else 0, total - size + 1, size)
            for group, size in enumerate(filter(None, sizes))
        ]

    def budget(self, blocks: int) -> int:
        """The usable bytes. A group that lies between two others wastes up to one slot."""
        return blocks * self.whole - (self.window_block if self.block and self.state else 0)

    def longest(self, blocks: int) -> int:
        """The most blocks that one sequence can have, beside its own state and a saved one."""
        return (self.budget(blocks) - 2 * self.state) // self.whole
