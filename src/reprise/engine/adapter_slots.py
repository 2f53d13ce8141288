"""Keeping the adapters that a step needs on the device."""

from collections.abc import Sequence

from reprise.models.adapters.reader import Adapter
from reprise.models.adapters.sites import Sites


class AdapterSlots:
    """For the engine's thread. Slot 0 is the base model's, and stays empty."""

    def __init__(self, sites: Sites, count: int) -> None:
        self._sites, self._count = sites, count
        self._slots: dict[str, int] = {}  # By digest, the least recently used first.
        self.held: frozenset[str] = frozenset()  # Any thread may read this.

    def of(self, adapters: Sequence[Adapter | None]) -> list[int]:
        """The slot of each. There are no more different ones than slots."""
        wanted = {adapter.digest: adapter for adapter in adapters if adapter}
        for digest in wanted.keys() & self._slots.keys():
            self._slots[digest] = self._slots.pop(digest)
        for digest in wanted.keys() - self._slots.keys():
            is_full = len(self._slots) == self._count
            slot = self._slots.pop(next(iter(self._slots))) if is_full else len(self._slots) + 1
            self._sites.load(slot, wanted[digest].packed)
            self._slots[digest] = slot
            self.held = frozenset(self._slots)
        return [self._slots[adapter.digest] if adapter else 0 for adapter in adapters]
