"""Sending an answer, whole or as server-sent events, for as long as the client listens."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from reprise.engine.request import Delta, Request
from reprise.errors import GenerationError
from reprise.server.driver import Driver, Stream
from reprise.server.errors import Json, error_body

KEEP_ALIVE_SECONDS = 5
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Reply(Response, ABC):
    """A protocol says how an answer looks. This runs the requests and does the sending."""

    def __init__(self, driver: Driver, requests: Sequence[Request], streamed: bool | None) -> None:
        super().__init__()
        self.requests = requests
        self._driver = driver
        self._streamed = streamed

    @abstractmethod
    def whole(self) -> dict[str, Any]:
        """The body, once every request has finished."""

    def opening(self) -> Iterable[str]:
        return ()

    @abstractmethod
    def events(self, delta: Delta) -> Iterable[str]: ...

    @abstractmethod
    def closing(self) -> Iterable[str]: ...

    @abstractmethod
    def failure(self, message: str) -> Iterable[str]: ...

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = self._driver.open(self.requests)
        watcher = asyncio.create_task(_watch(receive, stream))
        try:
            if self._streamed:
                await self._send_events(stream, send)
            elif response := await self._await_whole(stream):
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            self._driver.close(stream)

    async def _await_whole(self, stream: Stream) -> Response | None:
        try:
            while stream.is_open:
                await stream.take(KEEP_ALIVE_SECONDS)
        except GenerationError as error:
            return Json(error_body(500, str(error)), 500)
        return Response(status_code=499) if stream.hung_up else Json(self.whole())

    async def _send_events(self, stream: Stream, send: Send) -> None:
        async def write(events: Iterable[str], more: bool = True) -> None:
            body = "".join(events).encode()
            if body or not more:
                await send({"type": "http.response.body", "body": body, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        await write(self.opening())
        try:
            while stream.is_open:
                if deltas := await stream.take(KEEP_ALIVE_SECONDS):
                    await write(event for delta in deltas for event in self.events(delta))
                else:
                    await write([": keep-alive\n\n"])
            await write(() if stream.hung_up else self.closing(), more=False)
        except GenerationError as error:
            await write(self.failure(str(error)), more=False)


async def _watch(receive: Receive, stream: Stream) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    stream.hang_up()
