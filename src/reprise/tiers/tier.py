"""A store as the engine needs it: written behind its back, and never the cause of an error."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from reprise.tiers.store import Entry, Space, Store, StoreDamaged

log = logging.getLogger(__name__)
_T = TypeVar("_T")

READ_BLOCKS = 16
BATCH_BYTES = 8 << 20
BACKLOG_BYTES = 128 << 20
REST_SECONDS = 5  # After a failure, so that a dead store costs one wait and not one a request.
_RECENT_KEYS = 1 << 14


@dataclass
class TierCounts:
    written: int = 0  # Blocks.
    damaged: int = 0
    errors: int = 0


class Tier:
    """Changes are made in order on one thread. Blocks that wait for it can be read already."""

    def __init__(self, store: Store, space: Space) -> None:
        self.store = store
        self.counts = TierCounts()
        self._space = space
        self._writer = ThreadPoolExecutor(1, f"{store.name}-writer")
        self._lock = threading.Lock()
        self._pending: dict[bytes, bytes] = {}
        self._backlog = 0
        self._deleting: list[str] = []  # Realms whose entries are about to go.
        self._recent: OrderedDict[bytes, float] = OrderedDict()  # When keys were handed in.
        self._resting = {"read": 0.0, "write": 0.0}

    @property
    def has_room(self) -> bool:
        return self._backlog < BACKLOG_BYTES

    def find(self, realm: str, keys: Sequence[bytes]) -> set[bytes]:
        if realm in self._deleting or not keys:
            return set()
        pending = {key for key in keys if key in self._pending}
        return pending | self.attempt("read", partial(self.store.find, realm, keys), set[bytes]())

    def read(self, realm: str, keys: Sequence[bytes], labels: Sequence[bytes]) -> list[memoryview]:
        """The keys and values of the first few of these blocks, as far as they can be read."""
        if realm in self._deleting:
            return []
        labels, some = labels[:READ_BLOCKS], keys[:READ_BLOCKS]
        pending = list(map(self._pending.get, some))
        stored: list[bytes | None] = [None] * len(some)
        if not all(pending):
            stored = self.attempt("read", partial(self.store.read, realm, some), stored)
        blocks: list[memoryview] = []
        for label, waiting, sealed in zip(labels, pending, stored, strict=True):
            if (kv := self._space.unseal(label, waiting or sealed)) is None:
                if sealed is not None:
                    self.counts.damaged += 1
                    log.warning("A damaged block in the %s tier is recomputed.", self.store.name)
                    # Its successors may be damaged too, and are about to be recomputed anyway.
                    self.change(partial(self.store.delete, realm, keys[len(blocks) :]))
                break
            blocks.append(kv)
        return blocks

    def was_written(self, key: bytes, since: float) -> bool:
        return self._recent.get(key, -1) >= since

    def entry(self, depth: int, key: bytes, label: bytes, kv: bytes) -> Entry:
        """An entry that is sure to be passed to `write` next."""
        entry = Entry(depth, key, label, self._space.seal(label, kv))
        with self._lock:
            self._pending[key] = entry.sealed
            self._backlog += len(entry.sealed)
        self._recent[key] = time.monotonic()
        if len(self._recent) > _RECENT_KEYS:
            self._recent.popitem(last=False)
        return entry

    def write(self, realm: str, keys: Sequence[bytes], entries: Sequence[Entry]) -> None:
        step = max(1, BATCH_BYTES // len(entries[0].sealed)) if entries else 1
        for start in range(0, len(entries) or 1, step):
            self._writer.submit(self._write, realm, keys, entries[start : start + step])

    def delete(self, realm: str, keys: Sequence[bytes] | None) -> "Future[bool]":
        self._recent.clear()
        self._deleting.append(realm)

        def delete() -> bool:
            self._resting["write"] = 0  # Somebody is waiting to hear whether it worked.
            try:
                return self._changed(partial(self.store.delete, realm, keys))
            finally:
                self._deleting.remove(realm)

        return self._writer.submit(delete)

    def change(self, action: Callable[[], object]) -> "Future[bool]":
        return self._writer.submit(self._changed, action)

    def flush(self) -> None:
        self._writer.submit(bool).result()

    def attempt(self, kind: str, action: Callable[[], _T], otherwise: _T) -> _T:
        """Reads and writes rest apart, since a full store can still be read."""
        if time.monotonic() < self._resting[kind]:
            return otherwise
        try:
            result = action()
        except StoreDamaged as error:
            self.counts.damaged += 1
            log.warning("%s.", error)
            return otherwise
        except Exception as error:  # Whatever goes wrong in a store, it is only a miss.
            self.counts.errors += 1
            if not self._resting[kind]:
                log.warning("Cannot %s the %s tier, so it misses: %s", kind, self.store.name, error)
            self._resting[kind] = time.monotonic() + REST_SECONDS
            return otherwise
        self._resting[kind] = 0
        return result

    def _changed(self, action: Callable[[], object]) -> bool:
        return self.attempt("write", lambda: action() is None, False)

    def _write(self, realm: str, keys: Sequence[bytes], entries: Sequence[Entry]) -> None:
        try:
            if self._changed(partial(self.store.write, realm, keys, entries)):
                self.counts.written += len(entries)
        finally:
            with self._lock:
                for entry in entries:
                    self._pending.pop(entry.key, None)
                    self._backlog -= len(entry.sealed)
