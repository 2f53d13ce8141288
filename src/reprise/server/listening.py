"""Taking a port before the model loads, and serving on it until a signal comes."""

import logging
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import TYPE_CHECKING

from reprise.errors import InvalidValue
from reprise.server.settings import ServerSettings

if TYPE_CHECKING:
    from fastapi import FastAPI

log = logging.getLogger(__name__)


def bind(settings: ServerSettings) -> socket.socket:
    """Take the port before the model loads, so that a mistake shows at once."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    # asyncio turns off Nagle's algorithm only on sockets that name TCP.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        # Until one of them listens, two sockets that both have SO_REUSEADDR can share a port. So it
        # is used only if needed, as it is while the connections of an earlier server linger.
        with suppress(OSError):
            listener.bind((settings.host, settings.port))
            return listener
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise InvalidValue(
            f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}. "
            "Choose another --host or --port."
        ) from error
    return listener


def allow_many_files() -> None:
    """Each connection is one, and the usual soft limit of 1,024 is less than one key's queue."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS may allow no more than the second, whatever its hard limit says.
    for wanted in 65536 if hard == resource.RLIM_INFINITY else hard, 10240:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return


def heed_sigterm() -> None:
    """Linux drops a signal to a container's first process, unless that has a handler for it."""
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))


def run(
    app: "FastAPI",
    settings: ServerSettings,
    listener: socket.socket,
    on_signal: Callable[[], object] = lambda: None,
    has_failed: Callable[[], bool] = lambda: False,
) -> None:
    """Serve until a signal or a failure comes, and then until the running requests have ended."""
    import uvicorn

    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        ws="none",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=settings.shutdown_timeout,
        ssl_certfile=settings.ssl_certfile and os.path.expanduser(settings.ssl_certfile),
        ssl_keyfile=settings.ssl_keyfile and os.path.expanduser(settings.ssl_keyfile),
    )
    try:
        config.load()
    except OSError as error:
        raise InvalidValue(f"Cannot use --ssl-certfile and --ssl-keyfile: {error}") from error

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            if not self.should_exit:
                app.state.is_stopping = True
                on_signal()
            super().handle_exit(sig, frame)

        async def on_tick(self, counter: int) -> bool:
            if has_failed():
                self.handle_exit(signal.SIGTERM, None)
            return await super().on_tick(counter)

    server = Server(config)
    # Uvicorn raises the signal again once it has stopped, which would make the exit code nonzero.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    # Connections inherit this, and so do not keep the next server from the port.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    host, port = listener.getsockname()[:2]
    try:
        listener.listen()
    except OSError as error:
        raise InvalidValue(f"Cannot listen on {host}:{port}: {error.strerror}.") from error
    scheme = "https" if config.is_ssl else "http"
    log.info("Serving on %s://%s:%d", scheme, f"[{host}]" if ":" in host else host, port)
    server.run([listener])
    if has_failed():
        sys.exit(1)


def exit_within(seconds: float) -> None:
    """Whatever still holds the process then. The stores take no harm from a sudden end."""

    def give_up() -> None:
        log.warning("--shutdown-timeout has passed, so what the tiers have not written is dropped.")
        os._exit(0)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
