"""One engine of a fleet."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from starlette.exceptions import HTTPException

from reprise.backends.cpu.machine import usable_cores
from reprise.engine.delta import Delta
from reprise.engine.request import Request
from reprise.errors import GenerationError, InvalidValue, Unsatisfiable
from reprise.fleet.adapters import with_weights
from reprise.fleet.block_reports import BlockReport, BlockReporter
from reprise.fleet.settings import LaunchSettings
from reprise.fleet.wire import RemoteRequest, ReplicaInfo
from reprise.server.app import create_service, run_engine
from reprise.server.http.reply import KEEP_ALIVE_SECONDS
from reprise.server.http.threads import current_share, in_thread, thread_shares
from reprise.server.served import load_served
from reprise.server.stream import Stream, is_set_within

log = logging.getLogger(__name__)
# Each message costs the gateway 1 to 2 ms in Ray, so a busy replica sends several deltas in one.
MESSAGES_PER_SECOND = 100
MAX_DELAY_SECONDS = 0.25


class _Hold:
    """Keeps a stream's deltas back, so that its backlog fills and the engine pauses it."""

    def __init__(self) -> None:
        self.lifted = asyncio.Event()
        self.lifted.set()
        self._lapse: asyncio.TimerHandle | None = None

    def last(self, seconds: float) -> None:
        if self._lapse:
            self._lapse.cancel()
        self.lifted.clear()
        self._lapse = asyncio.get_running_loop().call_later(seconds, self.lifted.set)


class Replica:
    """Its methods return an error that concerns one request, and raise if the engine failed.

    A call whose `to` names another replica does nothing: that one is gone, so Ray has picked this.
    """

    async def start(
        self, launch: LaunchSettings, name: str, rank: int, cpus: float, cores: list[int]
    ) -> None:
        self._running = AsyncExitStack()
        self._holds: WeakValueDictionary[str, _Hold] = WeakValueDictionary()
        model, config, settings, _ = launch
        self._shares = thread_shares(len(settings.api_key))
        share = min(1, cpus / usable_cores())  # Replicas divide the memory as they do the cores.
        if cores:  # The engine's thread inherits this.
            os.sched_setaffinity(0, cores)
        if settings.request_log:
            path = Path(settings.request_log)
            settings = replace(settings, request_log=str(path.with_stem(f"{path.stem}-{rank}")))
        os.environ.setdefault("REPRISE_CPU_THREADS", str(max(1, int(cpus))))
        served = load_served(model, config, settings, rank, share)
        if not served.generator:
            raise InvalidValue("A fleet's main model must generate text. See --pooling-models.")
        processor, engine = served.generator
        self._reporter = BlockReporter(engine.scheduler.pool.capacity, config.block_size)
        engine.follow_changes(self._reporter)
        self._service = create_service(model, settings, served, rank)
        location = f"process {os.getpid()} of {socket.gethostname()}"
        limits = processor.defaults, processor.vocab_size, processor.max_model_len
        self._info = ReplicaInfo(
            name,
            rank,
            location,
            engine.runner.arithmetic,
            *limits,
            engine.runner.layout,
            engine.features.vision if engine.features else None,
            tuple(adapter.without_weights() for adapter in served.adapters),
            tuple((name, own.path, own.info) for name, own in self._service.poolers.items()),
        )
        await self._running.enter_async_context(run_engine(self._service))

    async def stop(self) -> None:
        await self._running.aclose()

    async def check_health(self) -> None:
        if failure := self._service.failure:
            raise GenerationError(failure)

    async def info(self, unlike: Collection[str] = ()) -> ReplicaInfo:
        """`unlike` is for the `NamedReplicaRouter`."""
        return self._info

    async def report(self, cursor: int, *, to: str) -> BlockReport | None:
        if to != self._info.name:
            return None
        await self.check_health()
        slots = self._service.engine.adapters
        return self._reporter.since(cursor)._replace(adapters=slots.held if slots else frozenset())

    async def run(
        self,
        route: Callable[..., Awaitable[Any]],
        tenant: str,
        arguments: Mapping[str, Any],
        *,
        to: str,
    ) -> tuple[ReplicaInfo, Any] | None:
        """Call one of a single server's routes."""
        if to != self._info.name:
            return None
        await self.check_health()
        current_share.set(self._shares[tenant])
        try:
            answer = await route(service=replace(self._service, tenant=tenant), **arguments)
        except (InvalidValue, HTTPException) as error:
            answer = error
        except Exception as error:
            answer = HTTPException(500, str(await self._request_error(error)))
        return self._info, answer

    async def generate(
        self, remote: RemoteRequest, key: str, *, to: str
    ) -> AsyncIterator[list[Delta] | GenerationError]:
        """Yield the deltas that the gateway lacks. An empty list says that the replica is alive."""
        if to != self._info.name:
            return
        hold = self._holds[key] = _Hold()
        try:
            current_share.set(self._shares[remote.options.tenant])
            request = await in_thread(self._request, remote)
            prior = [iter(tokens) for tokens in request.prior_tokens]
            with self._service.client.open(stream := Stream([request])):
                while stream.is_open:
                    while not await is_set_within(hold.lifted, KEEP_ALIVE_SECONDS):
                        yield []
                    deltas = await stream.take(KEEP_ALIVE_SECONDS)
                    deltas = [delta for delta in deltas if _is_new(delta, prior[delta.branch])]
                    yield deltas
                    delay = self._service.client.load.total() / MESSAGES_PER_SECOND if deltas else 0
                    await is_set_within(stream.ended, min(delay, MAX_DELAY_SECONDS))
        except InvalidValue as error:
            yield Unsatisfiable(str(error))
        except Exception as error:
            yield await self._request_error(error)

    async def hold(self, key: str, seconds: float, *, to: str) -> None:
        """Pause the `generate` that has this key, for `seconds` from now.

        A pause lapses unless it is renewed, so none outlasts a gateway or a lost message.
        """
        if hold := self._holds.get(key):
            hold.last(seconds)

    def _request(self, remote: RemoteRequest) -> Request:
        if named := remote.options.adapter:
            adapter = with_weights(named, self._service)
            remote = remote._replace(options=replace(remote.options, adapter=adapter))
        return remote.request(self._service.processor)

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
