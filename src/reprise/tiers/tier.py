"""What the engine asks of a place for blocks beyond the pool."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from reprise.backends.base import Bytes, Export
from reprise.cache.chain import Chain
from reprise.cache.pins import Pin

READ_BLOCKS = 16
# Copies out the block at a depth, into the given memory or its own, unless part of it is gone.
Exporter = Callable[[int, Bytes | None], Export | None]


@dataclass
class TierCounts:
    written: int = 0  # Blocks.
    damaged: int = 0
    errors: int = 0


class Offer(NamedTuple):
    """Computed blocks of one chain."""

    realm: str
    chain: Chain
    depths: range
    found: set[bytes]  # The keys that the tier had...
    found_at: float  # ...at this time.


class Taken(NamedTuple):
    reached: int  # The depth from which on it had no room.
    first_new: int | None


class Tier(Protocol):
    """It is never the cause of an error."""

    name: str
    counts: TierCounts

    @property
    def evictions(self) -> int: ...

    def find(self, realm: str, keys: Sequence[bytes]) -> set[bytes]:
        """It may wait, as `read` and `flush` may. The rest is for the engine's thread."""

    def read(
        self, realm: str, keys: Sequence[bytes], labels: Sequence[bytes]
    ) -> Generator[memoryview, None, None]:
        """The first READ_BLOCKS of these, as far as they can be read. Each lasts until the next."""

    def save(self, offer: Offer, export: Exporter) -> Taken:
        """Mark the chain as just used, and copy what is new."""

    def delete(self, realm: str, keys: Sequence[bytes] | None) -> "Future[bool]":
        """Any keys or, with None, all of a realm."""

    def pin(self, pin: Pin) -> None: ...

    def unpin(self, pin: Pin, shared: int, until: float) -> None:
        """Its first `shared` blocks have other pins, none of which lasts beyond `until`."""

    def flush(self) -> None: ...
