"""Numbered batches over ZeroMQ, with replay, as vLLM sends them."""

import itertools
import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import zmq

from reprise.errors import InvalidValue
from reprise.json_settings import KvEventsConfig

log = logging.getLogger(__name__)
Socket = zmq.Socket[bytes]
_END_OF_REPLAY = [b"", b"\xff" * 8, b""]


class Publisher:
    """Nothing here waits for a subscriber. One that is `hwm` batches behind loses the next ones."""

    def __init__(self, settings: KvEventsConfig) -> None:
        self._topic = settings.topic.encode()
        self._history: deque[tuple[int, bytes]] = deque(maxlen=settings.buffer_steps)
        self._numbers = itertools.count()
        self._thread = ThreadPoolExecutor(1, "events")
        context = zmq.Context()
        self._socket = _open(
            context.socket(zmq.PUB), settings.endpoint, settings.bind, settings.hwm
        )
        weakref.finalize(self, _close, self._socket).atexit = False
        if settings.replay_endpoint:
            room = 2 * settings.buffer_steps + 2  # For a whole replay, with its end.
            replays = _open(context.socket(zmq.ROUTER), settings.replay_endpoint, True, room)
            arguments = replays, self._topic, self._history
            threading.Thread(target=_replay, args=arguments, daemon=True).start()

    def send(self, encode: Callable[[], bytes]) -> None:
        self._thread.submit(self._publish, encode)

    def _publish(self, encode: Callable[[], bytes]) -> None:
        try:
            payload, number = encode(), next(self._numbers)
            self._history.append((number, payload))
            self._socket.send_multipart([self._topic, number.to_bytes(8), payload])
        except Exception as error:
            log.error("KV events are lost: %r", error)


def _replay(socket: Socket, topic: bytes, history: deque[tuple[int, bytes]]) -> None:
    with socket, suppress(zmq.ContextTerminated):
        while True:
            client, *frames = socket.recv_multipart()
            if len(frames) != 2:
                continue
            start = int.from_bytes(frames[1][:8])
            for number, payload in list(history):
                if number >= start:
                    socket.send_multipart([client, b"", topic, number.to_bytes(8), payload])
            socket.send_multipart([client, b"", *_END_OF_REPLAY])


def _close(socket: Socket) -> None:
    socket.close()
    ending = threading.Thread(target=socket.context.term, daemon=True)
    ending.start()
    ending.join(1)  # It waits for the replay thread, which may be the one collecting garbage.


def _open(socket: Socket, endpoint: str, binds: bool, hwm: int) -> Socket:
    socket.sndhwm, socket.linger, socket.ipv6 = hwm, 0, "::" in endpoint
    try:
        (socket.bind if binds else socket.connect)(endpoint)
    except zmq.ZMQError as error:
        socket.close()
        raise InvalidValue(
            f"kv_events_config cannot use {endpoint}: {zmq.strerror(error.errno or 0)}. Choose "
            "another endpoint.",
            "kv_events_config",
        ) from error
    return socket
