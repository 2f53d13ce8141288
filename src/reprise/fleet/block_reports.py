"""A replica's reports of the blocks that it caches and evicts, for gateways to poll."""

import threading
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from reprise.cache.changes import Change
from reprise.engine.observer import Observer
from reprise.fleet.router import Member, hash_changes


class BlockReport(NamedTuple):
    start: int  # The cursor that was asked for.
    cursor: int  # What to ask for next.
    changes: dict[int, bool]
    is_snapshot: bool  # If so, `changes` lists everything that is cached.
    adapters: frozenset[str] = frozenset()  # The digests of those that are on its device.

    def apply(self, member: Member) -> None:
        member.adapters = self.adapters
        if self.is_snapshot:
            member.held.clear()
        if self.is_snapshot or self.start == member.cursor:
            member.update(self.changes.items())
            member.cursor = self.cursor


class BlockReporter(Observer):
    """It keeps the last `capacity` changes. A gateway that is further behind gets a snapshot."""

    def __init__(self, capacity: int, block_size: int) -> None:
        self._block_size = block_size
        self._own = Member()  # What a gateway that is up to date knows.
        self._latest: deque[tuple[int, bool]] = deque(maxlen=capacity)
        self._lock = threading.Lock()

    def on_cache_changed(self, changes: Sequence[Change]) -> None:
        hashes = hash_changes(changes, self._block_size)
        with self._lock:
            self._own.update(hashes)
            self._own.cursor += len(hashes)
            self._latest += hashes

    def since(self, cursor: int) -> BlockReport:
        with self._lock:
            now = self._own.cursor
            if now - cursor > len(self._latest):
                snapshot = dict.fromkeys(self._own.held, True)
                return BlockReport(cursor, now, snapshot, is_snapshot=True)
            latest_first = list(islice(reversed(self._latest), now - cursor))
            return BlockReport(cursor, now, dict(reversed(latest_first)), is_snapshot=False)
