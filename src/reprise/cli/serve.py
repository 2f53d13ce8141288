"""`reprise serve`"""

import gc
import logging
import os
import resource
import socket
import threading
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Annotated

from cyclopts import Group, Parameter

from reprise.config import EngineConfig
from reprise.errors import InvalidValue
from reprise.fleet.settings import FleetSettings, LaunchSettings
from reprise.server.gil import switch_threads_quickly
from reprise.server.served import check_served, load_served
from reprise.server.settings import ServerSettings

log = logging.getLogger(__name__)
_GRACE = 2  # Seconds after --shutdown-timeout, in which the requests that it cuts get their errors.

_SERVER, _ENGINE, _FLEET = map(Group.create_ordered, ("Server", "Engine", "Fleet"))
ServerFlags = Annotated[
    ServerSettings | None,
    Parameter(name="*", group=_SERVER, consume_multiple=True, negative_iterable=""),
]
EngineFlags = Annotated[EngineConfig | None, Parameter(name="*", group=_ENGINE)]
FleetFlags = Annotated[FleetSettings | None, Parameter(name="*", group=_FLEET)]


def serve(
    model: str, *, server: ServerFlags = None, engine: EngineFlags = None, fleet: FleetFlags = None
) -> None:
    """Serve a model over HTTP, in OpenAI's, Anthropic's and Ollama's protocols.

    The API is under /v1, and /dashboard shows what hits. `--config file.yaml` reads flags from a
    file. Those of vLLM's other flags that change no answer are accepted too.

    Args:
        model: A folder, a GGUF file, or a Hugging Face name such as Qwen/Qwen3-8B-GGUF:Q4_K_M.
    """
    settings = server or ServerSettings()
    listener = _bind(settings)
    switch_threads_quickly()
    _allow_many_files()
    config = engine or EngineConfig()
    check_served(model, config, settings)
    if fleet and fleet.replicas:
        from reprise.fleet.launch import serve_fleet

        return serve_fleet(LaunchSettings(model, config, settings, fleet), listener)
    _require_files(settings)
    log.info("Loading %s.", model)
    # Loading allocates many objects and frees few, so collecting would only slow it.
    gc.disable()
    # The web framework takes about as long to import as a small model's weights take to pack.
    importing = threading.Thread(target=import_module, args=["reprise.server.app"])
    importing.start()
    served = load_served(model, config, settings)
    importing.join()

    from reprise.server.app import create_app, run

    app = create_app(model, settings, served)
    gc.freeze()
    gc.enable()
    return run(app, settings, listener, partial(_exit_within, settings.shutdown_timeout + _GRACE))


def _exit_within(seconds: float) -> None:
    """Whatever still holds the process then. The stores take no harm from a sudden end."""

    def give_up() -> None:
        log.warning("--shutdown-timeout has passed, so what the tiers have not written is dropped.")
        os._exit(0)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()


def _require_files(settings: ServerSettings) -> None:
    """These are read once the model has loaded, which can take minutes."""
    for name in filter(None, (*settings.warm, settings.ssl_certfile, settings.ssl_keyfile)):
        if not os.path.exists(os.path.expanduser(name)):
            raise InvalidValue(f"There is no file {name}. Check its path.")


def _allow_many_files() -> None:
    """Each connection is one, and the usual soft limit of 1,024 is less than one key's queue."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS has a lower limit than it says.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, hard if hard > 0 else 65536), hard))


def _bind(settings: ServerSettings) -> socket.socket:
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
