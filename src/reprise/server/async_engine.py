"""Running the engine on its own thread, for callers on the event loop."""

import asyncio
import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from reprise.engine.delta import Delta
from reprise.engine.engine import Engine
from reprise.engine.request import Request
from reprise.engine.retention import Deletions
from reprise.errors import GenerationError
from reprise.server.stream import Stream

log = logging.getLogger(__name__)
_T = TypeVar("_T")
_IDLE_SECONDS = 1  # Between checks for expired pins, while no step runs.
_PAUSE_SECONDS = 0.05  # A client that sends its next request at once leaves no such pause.
CALLS_FOR_EACH_KEY = 4  # Between two steps. Some of them copy a list of all the cached blocks.


class AsyncEngine:
    """An `EngineClient`. Only its own thread touches the engine, and runs jobs between steps."""

    def __init__(self, engine: Engine) -> None:
        self.failure: str | None = None
        self.load: Counter[str] = Counter()
        self._engine = engine
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._streams: dict[str, tuple[Request, Stream]] = {}  # By request id.
        self._calls = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(CALLS_FOR_EACH_KEY)
        )
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)

    def drives(self, engine: Engine) -> bool:
        return engine is self._engine

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    async def stop(self) -> None:
        self._jobs.put(None)
        await asyncio.to_thread(self._thread.join)
        if self._engine.tiers:
            await asyncio.to_thread(self._engine.tiers.flush)

    @contextmanager
    def open(self, stream: Stream) -> Iterator[None]:
        stream.set_paused = partial(self._set_paused, stream.requests)
        for request in stream.requests:
            self._streams[request.id] = request, stream
            self.load[request.options.tenant] += 1
            self._jobs.put(partial(self._engine.submit, request))
        if self.failure:
            self._fail_streams()
        try:
            yield
        finally:
            for request in stream.requests:
                if request.id in self._streams:
                    self._forget(request)
                    self._jobs.put(partial(self._abort, request))

    async def call(self, tenant: str, function: Callable[[Engine], _T]) -> _T:
        """Run a function between two steps, in the tenant's turn."""
        future: Future[_T] = Future()

        def job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(self._engine))
                except Exception as error:
                    future.set_exception(error)

        async with self._calls[tenant]:
            self._jobs.put(job)
            return await asyncio.wrap_future(future)

    def _run(self) -> None:
        while True:
            try:
                for job in self._due_jobs():
                    if job is None:
                        return
                    job()
                if self._can_step and (deltas := self._engine.step()):
                    self._loop.call_soon_threadsafe(self._deliver, deltas)
            except Exception as error:
                log.exception("The engine has failed.")
                # The error's message may hold a tenant's tokens, and anybody can read this.
                kind = type(error).__name__
                self.failure = f"The engine has failed ({kind}). Restart the server."
                self._loop.call_soon_threadsafe(self._fail_streams)

    @property
    def _can_step(self) -> bool:
        return self._engine.has_work and not self.failure

    def _due_jobs(self) -> Iterator[Callable[[], object] | None]:
        """Jobs that come meanwhile wait for a step, or a flood of them would stop every answer."""
        if not self._can_step:
            yield self._await_job()
        for _ in range(self._jobs.qsize()):
            yield self._jobs.get()

    def _await_job(self) -> Callable[[], object] | None:
        turns = self._engine.next_turns
        has_turns = bool(turns and turns.has_work and not self.failure)
        try:
            return self._jobs.get(timeout=_PAUSE_SECONDS if has_turns else _IDLE_SECONDS)
        except Empty:
            return self._use_pause if has_turns else self._engine.retention.expire_pins

    def _use_pause(self) -> None:
        turns = self._engine.next_turns
        while turns and turns.has_work and self._jobs.empty():
            turns.step()

    def _abort(self, request: Request) -> None:
        if not self.failure:
            self._engine.abort(request)

    def _deliver(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            if delta.request_id in self._streams:
                request, stream = self._streams[delta.request_id]
                if stream.put(delta):
                    self._forget(request)

    def _forget(self, request: Request) -> None:
        del self._streams[request.id]
        self.load[request.options.tenant] -= 1

    def _set_paused(self, requests: Sequence[Request], paused: bool) -> None:
        for request in requests:
            self._jobs.put(partial(self._engine.pause if paused else self._engine.resume, request))

    def _fail_streams(self) -> None:
        error = GenerationError(self.failure)
        self._deliver([Delta(request_id, error=error) for request_id in self._streams])


async def succeeded(outcomes: Deletions | None) -> bool:
    return outcomes is not None and all(await asyncio.gather(*map(asyncio.wrap_future, outcomes)))
