"""Sending an answer, whole or as a stream of events, for as long as the client listens."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from reprise.engine.delta import Delta
from reprise.engine.request import Request
from reprise.errors import GenerationError
from reprise.server.http.errors import (
    CUT_SHORT,
    HUNG_UP,
    STREAM_FAILURE,
    error_body,
    error_response,
    is_cut_short,
    status_of,
)
from reprise.server.http.json_io import Json, json_pieces, to_json
from reprise.server.http.threads import in_thread
from reprise.server.stream import EngineClient, Stream

KEEP_ALIVE_SECONDS = 5
_BATCH_CHARS = 256 << 10
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}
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
        # Such an answer can take a hundred megabytes, so it is written in pieces on a thread.
        self._may_be_large = sum(request.params.n for request in requests) > 1 or any(
            (own.params.logprobs, own.params.prompt_logprobs) != (None, None) for own in requests
        )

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

    def frame(self, event: Event) -> tuple[str, str]:
        """What stands before and after an event's JSON in a stream."""
        return (f"event: {event['type']}\n" if "type" in event else "") + "data: ", "\n\n"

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
        if stream.disconnected:
            return Response(status_code=HUNG_UP)
        await self.before_end()
        if not self._may_be_large:
            return Json(self.full_body())
        body = await in_thread(self.full_body)
        return StreamingResponse(_batches(json_pieces(body)), media_type=Json.media_type)

    async def _send_events(self, stream: Stream, scope: Scope, send: Send) -> None:
        def failing(status: int, message: str) -> list[Event]:
            scope[STREAM_FAILURE] = status, message
            return [self.error_event(error_body(scope["path"], status, message))]

        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        async def write_events(events: Iterable[Event]) -> bool:
            """Returns whether there were any."""
            text = ""
            if self._may_be_large:
                async for text in _batches(self._encode(events, json_pieces)):
                    await write(text)
            elif text := "".join(self._encode(events, lambda event: [to_json(event)])):
                await write(text)
            return bool(text)

        headers = Headers({"content-type": self.stream_type} | _STREAM_HEADERS | stream.headers).raw
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        ending: Iterable[Event] = ()
        try:
            await write_events(self.start_events())
            due = time.monotonic() + KEEP_ALIVE_SECONDS
            while stream.is_open:
                deltas = await stream.take(due - time.monotonic())
                if not await write_events(event for own in deltas for event in self.events(own)):
                    if time.monotonic() < due:
                        continue
                    await write(self.keep_alive)
                due = time.monotonic() + KEEP_ALIVE_SECONDS
            if not stream.disconnected:
                await self.before_end()
                await write_events(self.end_events())
        except GenerationError as error:
            ending = failing(status_of(error), str(error))
        except asyncio.CancelledError:
            if not is_cut_short(scope):
                raise
            ending = failing(503, CUT_SHORT)
        await write("".join(self._encode(ending, json_pieces)) + self.stream_end, more=False)

    def _encode(
        self, events: Iterable[Event], encode: Callable[[Event], Iterable[str]]
    ) -> Iterator[str]:
        for event in events:
            before, after = self.frame(event)
            yield before
            yield from encode(event)
            yield after


async def _batches(pieces: Iterator[str]) -> AsyncIterator[str]:
    """Each is made on a thread, once the client has taken the one before."""

    def batch() -> str:
        text = ""
        while len(text) < _BATCH_CHARS and (piece := next(pieces, None)) is not None:
            text += piece
        return text

    while text := await in_thread(batch):
        yield text


async def until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _watch_for_disconnect(receive: Receive, stream: Stream) -> None:
    await until_disconnect(receive)
    stream.disconnect()
