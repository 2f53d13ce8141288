"""What a pool gives a sequence: a hit and, in a hybrid model's pool, a lease."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, MutableSequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from reprise.cache.chain import Chain

# Prompts that seem to part at a token may have run on together by chance.
_FORK_MARGIN = 16


@dataclass(frozen=True, slots=True)
class Hit:
    """A cached prefix: whole blocks to share, then the start of a `donor` block to copy."""

    tokens: int = 0
    blocks: tuple[int, ...] = ()
    donor: int | None = None
    reach: int = 0  # How far blocks are cached. A hybrid may not be able to resume there.
    state: int | None = None  # The slot of a recurrent model's.


class Worth(IntEnum):
    """How long an extra is kept once nobody holds it."""

    SPARE = 0  # Goes before anything else.
    LIKELY = 1
    LASTING = 2  # Goes with its block, unless nothing else can.
    PINNED = 3


class Route(NamedTuple):
    """A span's way: from the state in a slot or from none, leaving it in others by position."""

    source: int | None
    legs: tuple[tuple[int, int], ...]


class Lease(ABC):
    """A running sequence's hold on extras: the windows or states of hybrid.py."""

    slot: int | None = None  # Of its own recurrent state.

    def __init__(
        self,
        chain: Chain,
        table: MutableSequence[int],
        hit: Hit,
        resume_points: Mapping[int, Worth],
    ) -> None:
        self.chain, self.table = chain, table
        self.resume_points = dict(resume_points)  # Where others are likely to resume.
        if hit.reach >= hit.tokens + _FORK_MARGIN:
            self.fork(hit.reach)

    def fork(self, position: int) -> None:
        """Another prompt parts from this one here."""
        self.resume_points[position] = Worth.LASTING
        self.resume_points.setdefault(position - _FORK_MARGIN, Worth.LIKELY)

    def route(self, start: int, stop: int, writes_cache: bool) -> Route | None:
        """Plan a span."""
        return None

    @abstractmethod
    def restored(self, stop: int) -> None:
        """The tiers have brought the sequence so far, and its blocks are published."""

    @abstractmethod
    def computed(self, start: int, stop: int, writes_cache: bool) -> None:
        """The span is done, and its whole blocks are published."""

    @abstractmethod
    def end(self, computed: int, writes_cache: bool) -> None:
        """Just before the table is released."""
