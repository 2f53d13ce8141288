"""Running the engine on its own thread, for callers on the event loop."""

import asyncio
import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Protocol, TypeVar

from reprise.engine.engine import Engine
from reprise.engine.keeper import Deletions
from reprise.engine.request import Delta, Request
from reprise.errors import GenerationError
from reprise.server.monitoring.metrics import Metrics

log = logging.getLogger(__name__)
_T = TypeVar("_T")


# A request whose reader is this many tokens behind is paused.
MAX_BACKLOG = 1024
_IDLE_SECONDS = 1  # Between looks for expired pins, while no step runs.


class Stream:
    """The deltas of one HTTP request's prompts, on their way to its client."""

    def __init__(self, requests: Sequence[Request], throttle: Callable[[bool], None]) -> None:
        self.requests = requests
        self.hung_up = False
        self.headers: dict[str, str] = {}  # For the response.
        self._throttle = throttle
        self._unfinished = len(requests)
        self._deltas: list[Delta] = []
        self._news = asyncio.Event()

    @property
    def is_open(self) -> bool:
        return not self.hung_up and bool(self._unfinished or self._deltas)

    def put(self, delta: Delta) -> None:
        self._deltas.append(delta)
        self._unfinished -= delta.last
        if len(self._deltas) == MAX_BACKLOG:
            self._throttle(True)
        self._news.set()

    def hang_up(self) -> None:
        self.hung_up = True
        self._news.set()

    async def take(self, timeout: float) -> list[Delta]:
        """Everything that has arrived, waiting so long for at least something.

        An error is raised once the deltas before it have been taken.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._news.wait()
        self._news.clear()
        deltas, self._deltas = self._deltas, []
        if len(deltas) >= MAX_BACKLOG:
            self._throttle(False)
        for at, delta in enumerate(deltas):
            if delta.error:
                if not at:
                    raise delta.error
                self._deltas.append(delta)
                self._news.set()
                return deltas[:at]
        return deltas


class Dispatcher(Protocol):
    """Whatever gets requests answered."""

    load: Counter[str]  # Prompts that run or wait, by tenant.

    @property
    def failure(self) -> str | None: ...

    def open(self, requests: Sequence[Request]) -> Stream: ...

    def close(self, stream: Stream) -> None:
        """Stop whatever is still being computed for the stream."""


class Driver:
    """Only the driver's thread touches the engine. Other threads leave jobs for between steps."""

    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self.failure: str | None = None
        self.load: Counter[str] = Counter()
        self._engine = engine
        self._metrics = metrics
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._streams: dict[Request, Stream] = {}
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    async def stop(self) -> None:
        self._jobs.put(None)
        await asyncio.to_thread(self._thread.join)
        if self._engine.tiers:
            await asyncio.to_thread(self._engine.tiers.flush)

    def open(self, requests: Sequence[Request]) -> Stream:
        stream = Stream(requests, partial(self._throttle, requests))
        for request in requests:
            self._streams[request] = stream
            self.load[request.terms.tenant] += 1
            self._jobs.put(partial(self._engine.submit, request))
        if self.failure:
            self._fail_streams()
        return stream

    def close(self, stream: Stream) -> None:
        for request in stream.requests:
            if request in self._streams:
                self._forget(request)
                self._jobs.put(partial(self._abort, request))

    async def call(self, function: Callable[[Engine], _T]) -> _T:
        """Run a function between two steps."""
        future: Future[_T] = Future()

        def job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(self._engine))
                except Exception as error:
                    future.set_exception(error)

        self._jobs.put(job)
        return await asyncio.wrap_future(future)

    def _run(self) -> None:
        while True:
            try:
                if self._jobs.empty() and self._engine.has_work and not self.failure:
                    self._step()
                elif (job := self._await_job()) is None:
                    return
                else:
                    job()
            except Exception as error:
                log.exception("The engine has failed.")
                # The error's own words may hold a tenant's tokens, and anybody can read this.
                kind = type(error).__name__
                self.failure = f"The engine has failed ({kind}). Restart the server."
                self._loop.call_soon_threadsafe(self._fail_streams)

    def _await_job(self) -> Callable[[], object] | None:
        try:
            return self._jobs.get(timeout=_IDLE_SECONDS)
        except Empty:
            return self._engine.keeper.expire_pins

    def _step(self) -> None:
        deltas = self._engine.step()
        # Counted first, so that a client who has its answer finds it in the metrics.
        self._metrics.observe_step(deltas)
        if deltas:
            self._loop.call_soon_threadsafe(self._deliver, deltas)

    def _abort(self, request: Request) -> None:
        if not self.failure and self._engine.abort(request):
            self._metrics.observe_abort()

    def _deliver(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            if stream := self._streams.get(delta.request):
                stream.put(delta)
                if delta.last:
                    self._forget(delta.request)

    def _forget(self, request: Request) -> None:
        del self._streams[request]
        self.load[request.terms.tenant] -= 1

    def _throttle(self, requests: Sequence[Request], paused: bool) -> None:
        for request in requests:
            self._jobs.put(partial(self._engine.pause if paused else self._engine.resume, request))

    def _fail_streams(self) -> None:
        error = GenerationError(self.failure)
        self._deliver([Delta(r, 0, last=True, error=error) for r in self._streams])


async def succeeded(outcomes: Deletions | None) -> bool:
    return outcomes is not None and all(await asyncio.gather(*map(asyncio.wrap_future, outcomes)))
