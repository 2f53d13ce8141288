"""What a fleet's gateways must agree on: pins, adapters, stored responses and their counters."""

import asyncio
import inspect
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from operator import attrgetter
from typing import Any, cast

from fastapi import HTTPException
from prometheus_client.core import Metric
from ray.serve.handle import DeploymentHandle

from reprise.errors import InvalidValue
from reprise.fleet.adapters import AdapterChanges
from reprise.fleet.calls import UNREACHABLE, call
from reprise.fleet.pins import FleetPins
from reprise.fleet.registry import REPORT_SECONDS, ReplicaRegistry
from reprise.fleet.settings import LaunchSettings
from reprise.server.response_store import ResponseStore

_PROBE_SECONDS = 1


class Ledger:
    """A lone gateway has it in its own process. Under Ray Serve, it is a deployment."""

    def __init__(self, launch: LaunchSettings, registry: ReplicaRegistry) -> None:
        self.pins = FleetPins(registry, launch.server.share_cache_across_keys)
        self.responses = ResponseStore(launch.engine.cache_dir, launch.server.store_responses)
        self.adapters = AdapterChanges()
        self._counters: dict[str, list[Metric]] = {}  # Dead gateways' too, so no sum ever falls.

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        renewing = asyncio.create_task(self.pins.keep_renewing())
        try:
            yield
        finally:
            renewing.cancel()

    async def tally(self, gateway: str, counters: list[Metric]) -> list[Metric]:
        """Note one gateway's counters, and return the sums over all gateways."""
        self._counters[gateway] = counters
        totals = {own.name: Metric(own.name, own.documentation, own.type) for own in counters}
        sums: Counter[tuple[str, str, tuple[tuple[str, str], ...]]] = Counter()
        for metric in (metric for own in self._counters.values() for metric in own):
            for sample in metric.samples:
                sums[metric.name, sample.name, tuple(sample.labels.items())] += int(sample.value)
        for (family, name, labels), value in sums.items():
            totals[family].add_sample(name, dict(labels), value)
        return list(totals.values())

    async def ping(self) -> None:
        pass

    async def run(self, path: str, *arguments: Any, **named: Any) -> Any:
        """Call a method such as `pins.drop` for a `RemoteLedger`. A refusal is returned."""
        method = attrgetter(path)(self)
        try:
            if inspect.iscoroutinefunction(method):
                return await method(*arguments, **named)
            return await asyncio.to_thread(method, *arguments, **named)
        except (InvalidValue, HTTPException) as error:
            return error


class RemoteLedger:
    """Stands in for a `Ledger` that is a deployment."""

    def __init__(self, launch: LaunchSettings, handle: DeploymentHandle[Any]) -> None:
        self.pins = cast(FleetPins, _RemotePins(self))
        self.responses = cast(ResponseStore, _RemoteStore(self, launch.server.store_responses))
        self.adapters = cast(AdapterChanges, _RemotePart(self, "adapters"))
        self.is_away = False
        self._handle = handle
        self._totals: list[Metric] = []

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        probing = asyncio.create_task(self._keep_probing())
        try:
            yield
        finally:
            probing.cancel()

    async def tally(self, gateway: str, counters: list[Metric]) -> list[Metric]:
        """The last sums while the ledger is away. One gateway's would look like a restart."""
        with suppress(HTTPException):
            self._totals = await self.ask(REPORT_SECONDS, "tally", gateway, counters)
        return self._totals

    async def ask(self, seconds: float | None, *arguments: Any, **named: Any) -> Any:
        """It fails at once while the ledger is away, since a call that waits may hold a thread."""
        if not self.is_away:
            with suppress(*UNREACHABLE):
                async with asyncio.timeout(seconds):
                    answer = await call(self._handle, "run", *arguments, **named)
                if isinstance(answer, Exception):
                    raise answer
                return answer
        message = "The fleet's ledger cannot be reached. Try again shortly."
        raise HTTPException(503, message, {"Retry-After": "1"})

    async def _keep_probing(self) -> None:
        while True:
            try:
                async with asyncio.timeout(REPORT_SECONDS):
                    await call(self._handle, "ping")
                self.is_away = False
            except UNREACHABLE:
                self.is_away = True
            await asyncio.sleep(_PROBE_SECONDS)


class _RemotePins:
    def __init__(self, ledger: RemoteLedger) -> None:
        self._ledger = ledger

    def __getattr__(self, name: str) -> Any:
        # Without a time limit, since warming takes as long as its prefix does.
        return lambda *arguments: self._ledger.ask(None, f"pins.{name}", *arguments)


class _RemotePart:
    """Like the part that it stands for, it is for any thread but the event loop's."""

    def __init__(self, ledger: RemoteLedger, part: str) -> None:
        self._ledger, self._part = ledger, part
        self._loop = asyncio.get_running_loop()

    def __getattr__(self, name: str) -> Any:
        return lambda *arguments: self._call(name, *arguments)

    def _call(self, name: str, *arguments: Any, **named: Any) -> Any:
        asking = self._ledger.ask(REPORT_SECONDS, f"{self._part}.{name}", *arguments, **named)
        return asyncio.run_coroutine_threadsafe(asking, self._loop).result()


class _RemoteStore(_RemotePart):
    def __init__(self, ledger: RemoteLedger, is_on: bool) -> None:
        super().__init__(ledger, "responses")
        self.is_on = is_on

    def save(self, *arguments: Any, **named: Any) -> bool:
        try:
            return bool(self._call("save", *arguments, **named))
        except HTTPException:
            return False
