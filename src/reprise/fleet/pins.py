"""A fleet's pins. They are remembered, so that a replica that joins later gets them too."""

import asyncio
import logging
import pickle
import time
from collections import defaultdict
from operator import itemgetter
from typing import Any, NamedTuple

from fastapi import HTTPException

from reprise.fleet.adapters import with_weights
from reprise.fleet.registry import ReplicaRegistry, Route
from reprise.models.adapters.reader import Adapter
from reprise.server import operations
from reprise.server.cache_api import prefixes
from reprise.server.cache_api.prefixes import ChosenBody, PrefixBody
from reprise.server.http.threads import in_thread
from reprise.server.service import EngineService

log = logging.getLogger(__name__)
TENANT_BYTES = 64 << 20  # Of bodies, which may be far larger than the prefixes that they pin.


class _Key(NamedTuple):
    tenant: str
    id: str


class _Pin(NamedTuple):
    pickled_body: bytes  # So that its size in memory is known.
    expires: float
    adapter: Adapter | None


class FleetPins:
    """Every route that makes or removes a pin goes through it, to all the replicas."""

    def __init__(self, registry: ReplicaRegistry, shares_cache: bool) -> None:
        self._registry = registry
        self._shares_cache = shares_cache
        self._pins: dict[_Key, _Pin] = {}  # The oldest first.
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def warm(
        self, tenant: str, body: PrefixBody, adapter: Adapter | None = None
    ) -> dict[str, Any]:
        asked = set(self._registry.members.values())
        answers = await self._registry.ask(_warm, tenant, body=body, adapter=adapter)
        coldest: dict[str, Any] = min((own for _, own in answers), key=itemgetter("cached_tokens"))
        if coldest["pinned_until"]:
            pin = _Pin(pickle.dumps(body), coldest["pinned_until"], adapter)
            self._remember(_Key(tenant, coldest["id"]), pin)
            if not asked.issuperset(self._registry.members.values()):
                self._registry.joined.set()  # One joined meanwhile, and has not got this pin.
        return coldest

    async def unpin(self, tenant: str, body: ChosenBody) -> bool:
        async with self._lock_of(tenant):
            self._pins.pop(_Key(tenant, body.id), None)
            return await self._remove(prefixes.unpin, tenant, body=body)

    async def drop(self, tenant: str, body: ChosenBody) -> bool:
        async with self._lock_of(tenant):
            # Dropping a prefix removes the pins that extend it, and only the replicas know which.
            before = await self._in_place(tenant)
            self._pins.pop(_Key(tenant, body.id), None)
            success = await self._remove(prefixes.drop, tenant, body=body)
            for key in before - await self._in_place(tenant):
                self._pins.pop(key, None)
        return success

    async def reset(self, tenant: str, force: bool) -> bool:
        async with self._lock_of(tenant):
            route = operations.reset_prefix_cache
            if success := await self._remove(route, tenant, reset_running_requests=force):
                for key in self._in_cache_of(tenant):
                    del self._pins[key]
        return success

    async def keep_renewing(self) -> None:
        while True:
            await self._registry.joined.wait()
            self._registry.joined.clear()
            try:
                await self._renew()
            except Exception:
                log.exception("A replica that has joined may lack some pins.")

    async def _renew(self) -> None:
        """Pin everything again, for a replica that has joined. For the others it is a hit."""
        self._expire()
        for key in list(self._pins):
            async with self._lock_of(key.tenant):
                if pin := self._pins.get(key):  # It may have been removed while this loop waited.
                    body = pickle.loads(pin.pickled_body)
                    again = body.model_copy(update={"ttl": pin.expires - time.time()})
                    arguments = {"body": again, "adapter": pin.adapter}
                    await self._registry.call_all(_warm, key.tenant, arguments)

    def _lock_of(self, tenant: str) -> asyncio.Lock:
        """So that a renewal cannot undo a removal. Each cache has one, and waits for no other."""
        return self._locks["" if self._shares_cache else tenant]

    def _remember(self, key: _Key, pin: _Pin) -> None:
        """Beyond a tenant's limit, its oldest pins stay only on the replicas that have them."""
        self._expire()
        self._pins.pop(key, None)
        self._pins[key], size = pin, 0
        for own in [own for own in reversed(self._pins) if own.tenant == key.tenant]:
            if (size := size + len(self._pins[own].pickled_body)) > TENANT_BYTES:
                del self._pins[own]

    async def _remove(self, route: Route, tenant: str, **arguments: Any) -> bool:
        """It has not succeeded if a replica has missed it, and may yet come back."""
        was_whole = self._registry.is_whole
        try:
            answers = await self._registry.ask(route, tenant, **arguments)
        except HTTPException as error:
            if error.status_code != 404 or (was_whole and self._registry.is_whole):
                raise
            return False  # The silent replica may be the one that has it.
        return was_whole and self._registry.is_whole and all(own["success"] for _, own in answers)

    async def _in_place(self, tenant: str) -> set[_Key]:
        """The pins in a tenant's cache that some replica still has."""
        return {
            _Key(owner, prefix["id"])
            for owner in {key.tenant for key in self._in_cache_of(tenant)}
            for _, listing in await self._registry.ask(prefixes.list_prefixes, owner)
            for prefix in listing["prefixes"]
            if prefix["pinned_until"]
        }

    def _in_cache_of(self, tenant: str) -> list[_Key]:
        self._expire()
        return [key for key in self._pins if self._shares_cache or key.tenant == tenant]

    def _expire(self) -> None:
        self._pins = {key: pin for key, pin in self._pins.items() if pin.expires > time.time()}


async def _warm(body: PrefixBody, adapter: Adapter | None, service: EngineService) -> Any:
    """For each replica. One that has joined since the adapter was loaded must read it first."""
    if adapter:
        await in_thread(with_weights, adapter, service)
    return await prefixes.warm(body, service)
