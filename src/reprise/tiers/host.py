"""A GPU's blocks in page-locked host memory, which the GPU reads and writes directly."""

import threading
from collections import OrderedDict
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from reprise.backends.base import Bytes
from reprise.cache.chain import Chain
from reprise.tiers.tier import READ_BLOCKS, Exporter, TierCounts, TierLookup


class _Entry(NamedTuple):
    realm: str
    label: bytes
    slot: int


class HostTier:
    """It evicts the least recently used chain, from its tail. Pinned blocks stay on the GPU.

    The GPU makes its copies in order, so a slot can be read or reused while one is under way.
    """

    name = "host"

    def __init__(self, slots: Bytes) -> None:
        """A row for each block."""
        self.counts = TierCounts()
        self._slots = slots
        self._free = list(range(len(slots)))
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def find(self, realm: str, keys: Sequence[bytes]) -> set[bytes]:
        return {key for key in keys if key in self._entries}

    def read(
        self, realm: str, keys: Sequence[bytes], labels: Sequence[bytes]
    ) -> Generator[memoryview, None, None]:
        for key in keys[:READ_BLOCKS]:
            with self._lock:  # The slot is not given away while the reader has it.
                if (entry := self._entries.get(key)) is None:
                    return
                yield self._slots[entry.slot].data

    def labels(self, realm: str) -> list[bytes]:
        with self._lock:
            return [entry.label for entry in self._entries.values() if entry.realm == realm]

    def save(self, found: TierLookup, chain: Chain, depths: range, export: Exporter) -> range:
        keys = chain.keys(min(depths.stop, len(self._slots)))
        with self._lock:
            new = [depth for depth, key in enumerate(keys) if key not in self._entries]
            self._touch(keys)
            for depth in new:
                if not self._free:
                    self._free.append(self._entries.popitem(last=False)[1].slot)
                    self.counts.evicted += 1
                entry = _Entry(found.realm, chain.label(depth), self._free.pop())
                export(depth, self._slots[entry.slot])
                self._entries[keys[depth]] = entry
            self._touch(keys if new else ())
        self.counts.written += len(new)
        return range(min(new, default=depths.stop), depths.stop)

    def delete(self, realm: str, keys: Sequence[bytes] | None) -> "Future[bool]":
        with self._lock:
            for key in list(self._entries) if keys is None else keys:
                if key in self._entries and self._entries[key].realm == realm:
                    self._free.append(self._entries.pop(key).slot)
        done: Future[bool] = Future()
        done.set_result(True)
        return done

    def _touch(self, keys: Sequence[bytes]) -> None:
        for key in reversed(keys):
            if key in self._entries:
                self._entries.move_to_end(key)
