"""What a model keeps of its tokens, in bytes."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Layout:
    block: int  # For the layers that attend to everything.
    window_block: int = 0  # For those that slide.
    window: int = 0  # In tokens.
    state: int = 0  # For the recurrent ones, whatever the length.

    @property
    def whole(self) -> int:
        return self.block + self.window_block

    @property
    def is_hybrid(self) -> bool:
        return bool(self.window_block or self.state)

    @property
    def least(self) -> int:
        """What a block counts for without its window. It is never free, so ids are bounded."""
        return max(self.block, self.whole // 16)

    def slots(self, blocks: int) -> tuple[int, int]:
        """How many blocks and states there may be, in a budget of so many whole blocks."""
        budget = blocks * self.whole
        return budget // self.least, budget // self.state if self.state else 0

    def longest(self, blocks: int) -> int:
        """The blocks of a sequence that has the budget to itself, and resumes from a state."""
        return (blocks * self.whole - 2 * self.state) // self.whole
