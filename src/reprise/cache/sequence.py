"""What the pool knows of a sequence, and of the cached prefix that it starts from."""

from array import array
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from enum import IntEnum
from typing import NamedTuple

from reprise.cache.chain import Chain

# Two prompts may agree by chance for a few tokens past the place where they really fork.
FORK_MARGIN = 16


class Hit(NamedTuple):
    """A prefix to reuse: whole blocks to share, and then the start of one block to copy."""

    tokens: int = 0
    blocks: tuple[int, ...] = ()
    partial_block: int | None = None
    cached_length: int = 0  # More than `tokens` if some layer group cannot resume that far on.


class RetentionPriority(IntEnum):
    """How long a window or a saved state is kept once no sequence holds it."""

    LOW = 0  # Evicted before anything else.
    MEDIUM = 1  # Kept a fraction as long as blocks are.
    HIGH = 2  # Kept as long as its block, unless nothing else can be evicted.
    PINNED = 3


@dataclass(eq=False, slots=True)
class BaseSequence:
    chain: Chain
    _: KW_ONLY
    tenant: str = ""
    writes_cache: bool = True
    may_evict: bool = True  # To save a state that it does not need itself.
    # Positions where later prompts are likely to resume, so that windows and states are kept there.
    resume_points: Mapping[int, RetentionPriority] = field(default_factory=dict)

    # These describe it while it holds blocks.
    table: "array[int]" = field(default_factory=lambda: array("i"))
    computed: int = 0
    # `resume_points`, and the forks that have been found since.
    kept_points: dict[int, RetentionPriority] = field(default_factory=dict)

    def keep_fork(self, position: int) -> None:
        """Another prompt differs from this one from here on, so more are likely to."""
        self.kept_points[position] = RetentionPriority.HIGH
        self.kept_points.setdefault(position - FORK_MARGIN, RetentionPriority.MEDIUM)
