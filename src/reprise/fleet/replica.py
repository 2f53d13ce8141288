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
from reprise.fleet.block_reports import BlockReport, BlockReporter
from reprise.fleet.settings import LaunchSettings
from reprise.fleet.wire import HttpError, RemoteRequest, ReplicaInfo
from reprise.server.app import create_service, run_engine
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
        processor, engine = load(model, config, rank, share)
        self._reporter = BlockReporter(engine.scheduler.pool.capacity, config.block_size)
        engine.follow_changes(self._reporter)
        self._service = create_service(model, settings, processor, engine, rank)
        place = f"process {os.getpid()} of {socket.gethostname()}"
        limits = processor.defaults, processor.vocab_size, processor.max_model_len
        self._info = ReplicaInfo(
            name, rank, place, engine.runner.arithmetic, *limits, engine.runner.layout
        )
        await self._running.enter_async_context(run_engine(self._service))

    async def stop(self) -> None:
        await self._running.aclose()

    async def check_health(self) -> None:
        if failure := self._service.client.failure:
            raise GenerationError(failure)

    async def info(self) -> ReplicaInfo:
        return self._info

    async def report(self, cursors: Mapping[str, int]) -> tuple[ReplicaInfo, BlockReport]:
        await self.check_health()
        return self._info, self._reporter.since(cursors.get(self._info.name, 0))

    async def run(
        self, route: Callable[..., Awaitable[Any]], tenant: str, arguments: Mapping[str, Any]
    ) -> tuple[ReplicaInfo, Any]:
        """Call one of a lone server's routes."""
        await self.check_health()
        try:
            answer = await route(service=replace(self._service, tenant=tenant), **arguments)
        except InvalidValue as error:
            answer = HttpError(400, str(error), error.field)
        except HTTPException as error:
            answer = HttpError(error.status_code, error.detail)
        except Exception as error:
            answer = HttpError(500, str(await self._own_failure(error)))
        return self._info, answer

    async def generate(
        self, order: RemoteRequest, *, to: str
    ) -> AsyncIterator[list[Delta] | GenerationError]:
        """The tokens that are new. If the order was meant for another replica, none."""
        if to != self._info.name:
            return
        try:
            async with aclosing(self._progress(order)) as batches:
                async for progress in batches:
                    yield progress
        except InvalidValue as error:
            yield Unsatisfiable(str(error))
        except Exception as error:
            yield await self._own_failure(error)

    async def _progress(self, order: RemoteRequest) -> AsyncGenerator[list[Delta], None]:
        """One that is empty tells the gateway that this replica is alive."""
        request = await asyncio.to_thread(order.request, self._service.processor)
        stream, given = Stream([request]), list(map(iter, order.prior_tokens))
        self._service.client.open(stream)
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
                    hold = self._service.client.load.total() / MESSAGES_A_SECOND if progress else 0
                    due, beat = now + min(hold, LONGEST_HOLD_SECONDS), now + KEEP_ALIVE_SECONDS
                    progress = []
        except GenerationError:
            yield progress
            raise
        finally:
            self._service.client.close(stream)

    async def _own_failure(self, error: Exception) -> GenerationError:
        """The request's, unless it is the engine that has failed."""
        await self.check_health()
        if isinstance(error, GenerationError):
            return error
        log.error("A request has failed.", exc_info=error)
        kind = type(error).__name__  # Its own words may hold another tenant's tokens.
        return GenerationError(f"Replica {self._info.name} has failed on this request ({kind}).")
