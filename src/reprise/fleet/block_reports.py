"""A replica's reports of the blocks that it caches and evicts, for gateways to poll."""

import threading
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from reprise.cache.changes import Change
from reprise.engine.observer import Observer
from reprise.fleet.router import hash_changes


class BlockReport(NamedTuple):
    start: int  # The cursor that was asked for.
    cursor: int  # What to ask for next.
    changes: dict[int, bool]
    is_snapshot: bool  # If so, `changes` lists everything that is cached.


class BlockReporter(Observer):
    """It keeps the last `capacity` changes. A gateway that is further behind gets a snapshot."""

    def __init__(self, capacity: int, block_size: int) -> None:
        self._block_size = block_size
        self._held: set[int] = set()
        self._latest: deque[tuple[int, bool]] = deque(maxlen=capacity)
        self._count = 0
        self._lock = threading.Lock()

    def on_cache_changed(self, changes: Sequence[Change]) -> None:
        hashes = hash_changes(changes, self._block_size)
        with self._lock:
            for hash_, held in hashes:
                (self._held.add if held else self._held.discard)(hash_)
            self._latest += hashes
            self._count += len(hashes)

    def since(self, cursor: int) -> BlockReport:
        with self._lock:
            if (missed := self._count - cursor) > len(self._latest):
                snapshot = dict.fromkeys(self._held, True)
                return BlockReport(cursor, self._count, snapshot, is_snapshot=True)
            latest_first = list(islice(reversed(self._latest), missed))
            return BlockReport(cursor, self._count, dict(reversed(latest_first)), is_snapshot=False)
