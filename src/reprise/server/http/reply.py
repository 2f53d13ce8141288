"""Sending an answer, whole or as a stream of events, for as long as the client listens."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from reprise.engine.delta import Delta
from reprise.engine.request import Request
from reprise.errors import GenerationError
from reprise.server.http.errors import error_body, error_response, status_of
from reprise.server.http.json_io import Json, to_json
from reprise.server.stream import EngineClient, Stream

KEEP_ALIVE_SECONDS = 5
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}
# Uvicorn cancels the requests that outlast --shutdown-timeout.
_CUT_SHORT = "The server is shutting down, and could not finish this answer. Send it again."
STREAM_FAILURE = "reprise.stream_failure"  # In the scope: the status and message of an error event.
Event = dict[str, Any]


class Reply(Response, ABC):
    """Runs requests and sends their answer. A subclass gives it its protocol's shape."""

    stream_type = "text/event-stream; charset=utf-8"
    keep_alive = ": keep-alive\n\n"
    stream_end = ""  # Sent last, even after an error.

    def __init__(self, client: EngineClient, requests: Sequence[Request], streamed: bool) -> None:
        super().__init__()
        self._stream = Stream(requests)
        self.outputs = self._stream.outputs  # By request id, in the order of the requests.
        self.result = self.outputs[requests[0].id]
        self._client = client
        self._streamed = streamed

    def accumulate(self, delta: Delta) -> None:
        """Called for each delta in place of `events`, if the answer is not streamed."""
        for _ in self.events(delta):
            pass

    @abstractmethod
    def full_body(self) -> dict[str, Any]:
        """The body of an answer that is not streamed."""

    def start_events(self) -> Iterable[Event]:
        return ()

    @abstractmethod
    def events(self, delta: Delta) -> Iterable[Event]: ...

    @abstractmethod
    def end_events(self) -> Iterable[Event]: ...

    async def before_end(self) -> None:
        """Awaited once the answer is whole, and before the client can know that."""

    def encode(self, events: Iterable[Event]) -> str:
        return "".join(
            (f"event: {event['type']}\n" if "type" in event else "") + f"data: {to_json(event)}\n\n"
            for event in events
        )

    def error_event(self, error: dict[str, Any]) -> Event:
        """The event that reports an error in a stream, given the usual error body."""
        return error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = self._stream
        watcher = asyncio.create_task(_watch_for_disconnect(receive, stream))
        try:
            with self._client.open(stream):
                if self._streamed:
                    await self._send_events(stream, scope, send)
                else:
                    response = await self._await_response(stream, scope["path"])
                    response.headers.update(stream.headers)
                    await response(scope, receive, send)
        finally:
            watcher.cancel()

    async def _await_response(self, stream: Stream, path: str) -> Response:
        try:
            while stream.is_open:
                for delta in await stream.take():
                    self.accumulate(delta)
        except GenerationError as error:
            return error_response(path, status_of(error), str(error))
        except asyncio.CancelledError:
            return error_response(path, 503, _CUT_SHORT)
        if stream.disconnected:
            return Response(status_code=499)
        await self.before_end()
        return Json(self.full_body())

    async def _send_events(self, stream: Stream, scope: Scope, send: Send) -> None:
        def failing(status: int, message: str) -> list[Event]:
            scope[STREAM_FAILURE] = status, message
            return [self.error_event(error_body(scope["path"], status, message))]

        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        headers = Headers({"content-type": self.stream_type} | _STREAM_HEADERS | stream.headers).raw
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await write(self.encode(self.start_events()))
        ending: Iterable[Event] = ()
        try:
            due = time.monotonic() + KEEP_ALIVE_SECONDS
            while stream.is_open:
                deltas = await stream.take(due - time.monotonic())
                text = self.encode(event for delta in deltas for event in self.events(delta))
                if text or time.monotonic() >= due:
                    await write(text or self.keep_alive)
                    due = time.monotonic() + KEEP_ALIVE_SECONDS
            if not stream.disconnected:
                await self.before_end()
                ending = self.end_events()
        except GenerationError as error:
            ending = failing(status_of(error), str(error))
        except asyncio.CancelledError:
            ending = failing(503, _CUT_SHORT)
        await write(self.encode(ending) + self.stream_end, more=False)


async def _watch_for_disconnect(receive: Receive, stream: Stream) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    stream.disconnect()
