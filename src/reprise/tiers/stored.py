"""A store as the engine needs it: written behind its back, and never the cause of an error."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar

from reprise.backends.base import Export
from reprise.cache.pins import Pin
from reprise.tiers.store import Entry, Space, Store, StoreDamaged, state_of
from reprise.tiers.tier import READ_BLOCKS, Exporter, Offer, Taken, TierCounts

log = logging.getLogger(__name__)
_T = TypeVar("_T")

BATCH_BYTES = 8 << 20
REST_SECONDS = 5  # After a failure, so that a dead store costs one wait and not one a request.
_RECENT_KEYS = 1 << 14


class _Parcel(NamedTuple):
    depth: int
    key: bytes
    label: bytes
    export: Export


class StoredTier:
    """Changes are made in order on one thread. Blocks that wait for it can be read already."""

    def __init__(self, store: Store, space: Space, backlog_bytes: int) -> None:
        self.store = store
        self.name = store.name
        self.counts = TierCounts()
        self._space = space
        self._writer = ThreadPoolExecutor(1, f"{store.name}-writer")
        self._lock = threading.Lock()
        self._pending: dict[bytes, Export] = {}
        self._room = backlog_bytes
        self._deleting: list[str] = []  # Realms whose entries are about to go.
        self._recent: OrderedDict[bytes, float] = OrderedDict()  # When keys were handed in.
        self._resting = {"read": 0.0, "write": 0.0, "copy to": 0.0}

    @property
    def evictions(self) -> int:
        return self.store.evictions

    def find(self, realm: str, keys: Sequence[bytes]) -> set[bytes]:
        if realm in self._deleting or not keys:
            return set()
        pending = {key for key in keys if key in self._pending}
        return pending | self.attempt("read", partial(self.store.find, realm, keys), set[bytes]())

    def read(
        self, realm: str, keys: Sequence[bytes], labels: Sequence[bytes]
    ) -> Generator[memoryview, None, None]:
        if realm in self._deleting:
            return
        some = keys[:READ_BLOCKS]
        pending = list(map(self._pending.get, some))
        stored: list[bytes | None] = [None] * len(some)
        if not all(pending):
            stored = self.attempt("read", partial(self.store.read, realm, some), stored)
        for number, (waiting, sealed) in enumerate(zip(pending, stored, strict=True)):
            kv = waiting.arrived() if waiting else self._space.unseal(labels[number], sealed)
            if kv is None:
                if sealed is not None:
                    self.counts.damaged += 1
                    log.warning("A damaged block in the %s tier is recomputed.", self.name)
                    # Its successors may be damaged too, and are about to be recomputed anyway.
                    self.change(partial(self.store.delete, realm, keys[number:]))
                return
            yield memoryview(kv)

    def save(self, offer: Offer, export: Exporter) -> Taken:
        """Copies are made here, so a slow store holds no block of the pool."""
        reached, parcels = offer.depths.stop, []
        keys = offer.chain.keys(reached)
        for depth in offer.depths:
            if self._lacks(offer, keys[depth]):
                copy = partial(export, depth, None)
                if not (parcel := self._pack(depth, keys[depth], offer.chain.label(depth), copy)):
                    reached = depth
                    break
                parcels.append(parcel)
        if parcels or (reached == offer.depths.stop and self._room > 0):
            step = max(1, BATCH_BYTES // parcels[0].export.size) if parcels else 1
            for start in range(0, len(parcels) or 1, step):
                some = parcels[start : start + step]
                self._writer.submit(self._write, offer.realm, keys[:reached], some)
        return Taken(reached, parcels[0].depth if parcels else None)

    def save_state(self, offer: Offer, export: Callable[[], Export]) -> bool:
        """The state after the offer's blocks, which are saved. Returns whether it is new."""
        keys = offer.chain.keys(len(offer.depths))
        key, label = state_of(keys[-1])
        parcel = self._pack(len(keys), key, label, export) if self._lacks(offer, key) else None
        if parcel or self._room > 0:
            self._writer.submit(self._write, offer.realm, [*keys, key], [parcel] if parcel else [])
        return parcel is not None

    def pin(self, pin: Pin) -> None:
        self.change(partial(self.store.pin, pin))

    def unpin(self, pin: Pin, shared: int, until: float) -> None:
        self.change(partial(self.store.unpin, pin, shared, until))

    def delete(self, realm: str, keys: Sequence[bytes] | None) -> "Future[bool]":
        keys = keys and [*keys, *(state_of(key)[0] for key in keys)]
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
        self._writer.submit(lambda: None).result()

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
                log.warning("Cannot %s the %s tier, so it misses: %s", kind, self.name, error)
            self._resting[kind] = time.monotonic() + REST_SECONDS
            return otherwise
        self._resting[kind] = 0
        return result

    def _changed(self, action: Callable[[], object]) -> bool:
        def succeed() -> bool:
            action()
            return True

        return self.attempt("write", succeed, False)

    def _lacks(self, offer: Offer, key: bytes) -> bool:
        return key not in offer.found and self._recent.get(key, -1) < offer.found_at

    def _pack(
        self, depth: int, key: bytes, label: bytes, copy: Callable[[], Export | None]
    ) -> _Parcel | None:
        """A parcel that must be passed to `_write`, if there is room for one."""
        if self._room <= 0 or not (export := self.attempt("copy to", copy, None)):
            return None
        with self._lock:
            self._pending[key] = export
            self._room -= export.size
        self._recent[key] = time.monotonic()
        if len(self._recent) > _RECENT_KEYS:
            self._recent.popitem(last=False)
        return _Parcel(depth, key, label, export)

    def _write(self, realm: str, keys: Sequence[bytes], parcels: Sequence[_Parcel]) -> None:
        def write() -> None:
            entries = [
                Entry(depth, key, label, self._space.seal(label, export.arrived()))
                for depth, key, label, export in parcels
            ]
            self.store.write(realm, keys, entries)

        if self._changed(write):
            self.counts.written += len(parcels)
        with self._lock:
            for parcel in parcels:
                self._pending.pop(parcel.key, None)
                self._room += parcel.export.size
