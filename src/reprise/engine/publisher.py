"""Numbered batches over ZeroMQ, with replay, as vLLM sends them."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import zmq

from reprise.config import KvEvents
from reprise.errors import InvalidValue

log = logging.getLogger(__name__)
_END = [b"", b"\xff" * 8, b""]


class Publisher:
    """Nothing here waits for a subscriber. One that is `hwm` batches behind loses the next ones."""

    def __init__(self, settings: KvEvents) -> None:
        self._topic = settings.topic.encode()
        self._kept: deque[tuple[int, bytes]] = deque(maxlen=settings.buffer_steps)
        self._count = 0
        self._thread = ThreadPoolExecutor(1, "events")
        self._socket = _open(zmq.PUB, settings.endpoint, settings.bind, settings.hwm)
        if settings.replay_endpoint:
            # Room for a whole replay, with its end.
            replays = _open(
                zmq.ROUTER, settings.replay_endpoint, True, 2 * settings.buffer_steps + 2
            )
            threading.Thread(target=self._replay, args=[replays], daemon=True).start()

    def send(self, make: Callable[[], bytes]) -> None:
        self._thread.submit(self._publish, make).add_done_callback(_log_failure)

    def _publish(self, make: Callable[[], bytes]) -> None:
        payload, number = make(), self._count
        self._count += 1
        self._kept.append((number, payload))
        self._socket.send_multipart([self._topic, number.to_bytes(8), payload])

    def _replay(self, socket: "zmq.Socket[bytes]") -> None:
        while True:
            asker, *frames = socket.recv_multipart()
            if len(frames) != 2:
                continue
            start = int.from_bytes(frames[1][:8])
            for number, payload in list(self._kept):
                if number >= start:
                    socket.send_multipart([asker, b"", self._topic, number.to_bytes(8), payload])
            socket.send_multipart([asker, b"", *_END])


def _open(kind: int, endpoint: str, binds: bool, most_queued: int) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.sndhwm, socket.linger, socket.ipv6 = most_queued, 0, "::" in endpoint
    try:
        (socket.bind if binds else socket.connect)(endpoint)
    except zmq.ZMQError as error:
        raise InvalidValue(
            f"kv_events_config cannot use {endpoint}: {zmq.strerror(error.errno or 0)}. Choose "
            "another endpoint.",
            "kv_events_config",
        ) from error
    return socket


def _log_failure(future: "Future[None]") -> None:
    if error := future.exception():
        log.error("KV events are lost: %r", error)
