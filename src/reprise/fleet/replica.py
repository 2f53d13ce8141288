"""One engine of a fleet."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from pathlib import Path
from typing import Any

from starlette.exceptions import HTTPException

from reprise.backends.cpu.machine import usable_cores
from reprise.engine.delta import Delta
from reprise.engine.loader import load
from reprise.errors import GenerationError, InvalidValue, Unsatisfiable
from reprise.fleet.feed import Feed, Report
from reprise.fleet.settings import LaunchSettings
from reprise.fleet.wire import Card, Order, Refusal
from reprise.server.app import host, running
from reprise.server.http.reply import KEEP_ALIVE_SECONDS
from reprise.server.stream import Stream

log = logging.getLogger(__name__)
# Ray spends 1 to 2 ms of the gateway's time on a message, so a busy replica fills its messages.
MESSAGES_A_SECOND = 100
LONGEST_HOLD_SECONDS = 0.25


class Replica:
    """Errors that are the request's own are returned. One that is raised is the replica's."""

    async def start(
        self, launch: LaunchSettings, name: str, rank: int, cpus: float, cores: list[int]
    ) -> None:
        self._running = AsyncExitStack()
        model, config, settings, _ = launch
        share = min(1, cpus / usable_cores())  # Replicas divide the memory as they do the cores.
        if cores:  # For this thread, and so for the engine's, which it starts.
            os.sched_setaffinity(0, cores)
        if settings.request_log:
            path = Path(settings.request_log)
            settings = replace(settings, request_log=str(path.with_stem(f"{path.stem}-{rank}")))
        os.environ.setdefault("REPRISE_CPU_THREADS", str(max(1, int(cpus))))
        intake, engine = load(model, config, rank, share)
        self._feed = Feed(engine.scheduler.pool.capacity, config.block_size)
        engine.follow_changes(self._feed)
        self._service = host(model, settings, intake, engine, rank)
        place = f"process {os.getpid()} of {socket.gethostname()}"
        limits = intake.defaults, intake.vocab_size, intake.max_model_len
        self._card = Card(
            name, rank, place, engine.runner.arithmetic, *limits, engine.runner.layout
        )
        await self._running.enter_async_context(running(self._service))

    async def stop(self) -> None:
        await self._running.aclose()

    async def check_health(self) -> None:
        if failure := self._service.driver.failure:
            raise GenerationError(failure)

    async def card(self) -> Card:
        return self._card

    async def report(self, cursors: Mapping[str, int]) -> tuple[Card, Report]:
        await self.check_health()
        return self._card, self._feed.since(cursors.get(self._card.name, 0))

    async def run(
        self, route: Callable[..., Awaitable[Any]], tenant: str, arguments: Mapping[str, Any]
    ) -> tuple[Card, Any]:
        """Call one of a lone server's routes."""
        await self.check_health()
        try:
            answer = await route(service=replace(self._service, tenant=tenant), **arguments)
        except InvalidValue as error:
            answer = Refusal(400, str(error), error.field)
        except HTTPException as error:
            answer = Refusal(error.status_code, error.detail)
        except Exception as error:
            answer = Refusal(500, str(await self._own_failure(error)))
        return self._card, answer

    async def generate(
        self, order: Order, *, to: str
    ) -> AsyncIterator[list[Delta] | GenerationError]:
        """The tokens that are new. If the order was meant for another replica, none."""
        if to != self._card.name:
            return
        try:
            async with aclosing(self._progress(order)) as batches:
                async for progress in batches:
                    yield progress
        except InvalidValue as error:
            yield Unsatisfiable(str(error))
        except Exception as error:
            yield await self._own_failure(error)

    async def _progress(self, order: Order) -> AsyncGenerator[list[Delta], None]:
        """One that is empty tells the gateway that this replica is alive."""
        request = await asyncio.to_thread(order.request, self._service.intake)
        stream, given = Stream([request]), list(map(iter, order.prior_tokens))
        self._service.driver.open(stream)
        progress: list[Delta] = []
        due, beat = 0.0, time.monotonic() + KEEP_ALIVE_SECONDS
        try:
            while stream.is_open:
                until = due if progress else beat
                for delta in await stream.take(until - time.monotonic()):
                    if (token := next(given[delta.branch], None)) is None:
                        progress.append(delta)
                    elif token != delta.token:
                        raise GenerationError("A replica has died, and the next one disagrees.")
                now = time.monotonic()
                if now >= (due if progress else beat) or not stream.is_open:
                    yield progress
                    hold = self._service.driver.load.total() / MESSAGES_A_SECOND if progress else 0
                    due, beat = now + min(hold, LONGEST_HOLD_SECONDS), now + KEEP_ALIVE_SECONDS
                    progress = []
        except GenerationError:
            yield progress
            raise
        finally:
            self._service.driver.close(stream)

    async def _own_failure(self, error: Exception) -> GenerationError:
        """The request's, unless it is the engine that has failed."""
        await self.check_health()
        if isinstance(error, GenerationError):
            return error
        log.error("A request has failed.", exc_info=error)
        kind = type(error).__name__  # Its own words may hold another tenant's tokens.
        return GenerationError(f"Replica {self._card.name} has failed on this request ({kind}).")
