"""The adapters that a server offers, by the names that requests give as their model."""

import threading
from collections.abc import Iterable, Mapping
from typing import Protocol

from reprise.models.adapters.reader import Adapter


class Catalog(Protocol):
    """For any thread but the event loop's, since a fleet's may be in another process."""

    def listed(self) -> Mapping[str, Adapter]: ...

    def set(self, name: str, adapter: Adapter | None) -> None: ...


class LocalCatalog:
    def __init__(self, adapters: Iterable[Adapter] = ()) -> None:
        self._listed = {adapter.name: adapter for adapter in adapters}
        self._lock = threading.Lock()

    def listed(self) -> Mapping[str, Adapter]:
        return self._listed

    def set(self, name: str, adapter: Adapter | None) -> None:
        with self._lock:  # A new dict, since other threads may be reading the old one.
            changed = {**self._listed, name: adapter}
            self._listed = {name: own for name, own in changed.items() if own}
