"""One engine of a fleet."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, suppress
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
from reprise.fleet.wire import RemoteRequest, ReplicaInfo
from reprise.server.app import create_service, run_engine
from reprise.server.http.reply import KEEP_ALIVE_SECONDS
from reprise.server.stream import Stream

log = logging.getLogger(__name__)
# Each message costs the gateway 1 to 2 ms in Ray, so a busy replica sends several deltas in one.
MESSAGES_PER_SECOND = 100
MAX_DELAY_SECONDS = 0.25


class Replica:
    """Its methods return an error that concerns one request, and raise if the engine failed."""

    async def start(
        self, launch: LaunchSettings, name: str, rank: int, cpus: float, cores: list[int]
    ) -> None:
        self._running = AsyncExitStack()
        model, config, settings, _ = launch
        share = min(1, cpus / usable_cores())  # Replicas divide the memory as they do the cores.
        if cores:  # The engine's thread inherits this.
            os.sched_setaffinity(0, cores)
        if settings.request_log:
            path = Path(settings.request_log)
            settings = replace(settings, request_log=str(path.with_stem(f"{path.stem}-{rank}")))
        os.environ.setdefault("REPRISE_CPU_THREADS", str(max(1, int(cpus))))
        processor, engine = load(model, config, rank, share)
        self._reporter = BlockReporter(engine.scheduler.pool.capacity, config.block_size)
        engine.follow_changes(self._reporter)
        self._service = create_service(model, settings, processor, engine, rank)
        location = f"process {os.getpid()} of {socket.gethostname()}"
        limits = processor.defaults, processor.vocab_size, processor.max_model_len
        self._info = ReplicaInfo(
            name, rank, location, engine.runner.arithmetic, *limits, engine.runner.layout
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
        """Call one of a single server's routes."""
        await self.check_health()
        try:
            answer = await route(service=replace(self._service, tenant=tenant), **arguments)
        except (InvalidValue, HTTPException) as error:
            answer = error
        except Exception as error:
            answer = HTTPException(500, str(await self._request_error(error)))
        return self._info, answer

    async def generate(
        self, remote: RemoteRequest, *, to: str
    ) -> AsyncIterator[list[Delta] | GenerationError]:
        """Yield the deltas that the gateway lacks. An empty list says that the replica is alive."""
        if to != self._info.name:  # The chosen replica is gone, and Ray has picked another.
            return
        try:
            request = await asyncio.to_thread(remote.request, self._service.processor)
            prior = [iter(tokens) for tokens in request.prior_tokens]
            with self._service.client.open(stream := Stream([request])):
                while stream.is_open:
                    deltas = await stream.take(KEEP_ALIVE_SECONDS)
                    deltas = [delta for delta in deltas if _is_new(delta, prior[delta.branch])]
                    yield deltas
                    delay = self._service.client.load.total() / MESSAGES_PER_SECOND if deltas else 0
                    with suppress(TimeoutError):
                        await asyncio.wait_for(stream.ended.wait(), min(delay, MAX_DELAY_SECONDS))
        except InvalidValue as error:
            yield Unsatisfiable(str(error))
        except Exception as error:
            yield await self._request_error(error)

    async def _request_error(self, error: Exception) -> GenerationError:
        """What to tell the client. This raises instead if the engine has failed."""
        await self.check_health()
        if isinstance(error, GenerationError):
            return error
        log.error("A request has failed.", exc_info=error)
        kind = type(error).__name__  # Its message may hold another tenant's tokens.
        return GenerationError(f"Replica {self._info.name} has failed on this request ({kind}).")


def _is_new(delta: Delta, prior_tokens: Iterator[int]) -> bool:
    prior = next(prior_tokens, None)
    if prior not in (None, delta.token):
        raise GenerationError("A replica has died, and the next one disagrees.")
    return prior is None
