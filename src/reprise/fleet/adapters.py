"""A fleet's adapters. Gateways know their names and digests, and replicas hold their weights."""

from collections.abc import Iterable, Mapping

from reprise.errors import InvalidValue
from reprise.models.adapters.reader import Adapter
from reprise.server.http.threads import in_thread
from reprise.server.service import EngineService


class AdapterChanges:
    """What has been loaded or, as None, unloaded since the start. It is part of the ledger."""

    def __init__(self) -> None:
        self._changes: dict[str, Adapter | None] = {}

    def listed(self) -> Mapping[str, Adapter | None]:
        return self._changes.copy()

    def set(self, name: str, adapter: Adapter | None) -> None:
        self._changes[name] = adapter


class FleetCatalog:
    def __init__(self, at_start: Iterable[Adapter], changes: AdapterChanges) -> None:
        self._at_start, self._changes = {own.name: own for own in at_start}, changes

    def listed(self) -> Mapping[str, Adapter]:
        latest = {**self._at_start, **self._changes.listed()}
        return {name: adapter for name, adapter in latest.items() if adapter}

    def set(self, name: str, adapter: Adapter | None) -> None:
        self._changes.set(name, adapter)


async def load(name: str, path: str, service: EngineService) -> Adapter:
    """For each replica."""
    adapter = await in_thread(service.processor.adapter_reader.read, name, path)
    service.adapters.set(name, adapter)
    return adapter.without_weights()


async def unload(name: str, service: EngineService) -> None:
    service.adapters.set(name, None)


def with_weights(wanted: Adapter, service: EngineService) -> Adapter:
    """A replica that has started since an adapter was loaded reads it when it is first asked."""
    held = service.adapters.listed().get(wanted.name)
    if held and held.digest == wanted.digest:
        return held
    adapter = service.processor.adapter_reader.read(wanted.name, wanted.path)
    if adapter.digest != wanted.digest:
        raise InvalidValue(
            f"The files of the adapter {wanted.name} have changed since it was loaded, or differ "
            "between machines. Load it again."
        )
    service.adapters.set(wanted.name, adapter)
    return adapter
