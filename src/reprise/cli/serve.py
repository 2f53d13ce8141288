"""`reprise serve`"""

import gc
import socket
import threading
from importlib import import_module
from typing import Annotated

from cyclopts import Parameter

from reprise.config import EngineConfig
from reprise.engine.loader import load
from reprise.errors import InvalidValue
from reprise.fleet.settings import Blueprint, FleetSettings
from reprise.models.hub import locate
from reprise.server.gil import switch_threads_quickly
from reprise.server.settings import ServerSettings

EngineFlags = Annotated[EngineConfig | None, Parameter(name="*", group="Engine")]
ServerFlags = Annotated[
    ServerSettings | None,
    Parameter(name="*", group="Server", consume_multiple=True, negative_iterable=""),
]
FleetFlags = Annotated[FleetSettings | None, Parameter(name="*", group="Fleet")]


def serve(
    model: str, *, server: ServerFlags = None, engine: EngineFlags = None, fleet: FleetFlags = None
) -> None:
    """Serve a model over HTTP.

    A launch line for vLLM works as it is, and so does its --config file.yaml.

    Parameters
    ----------
    model
        A Hugging Face name, such as HuggingFaceTB/SmolLM2-360M-Instruct, or a folder.
    """
    settings = server or ServerSettings()
    listener = _bind(settings)
    switch_threads_quickly()
    config = engine or EngineConfig()
    if fleet and fleet.replicas:
        from reprise.fleet.launch import serve_fleet

        return serve_fleet(Blueprint(model, config, settings, fleet), listener)
    # Starting makes many objects and little garbage.
    gc.disable()
    folder = locate(model, config.revision, config.download_dir)
    # The web framework takes about as long to import as a small model's weights take to pack.
    importing = threading.Thread(target=import_module, args=["reprise.server.app"])
    importing.start()
    loaded = load(str(folder), config)
    importing.join()

    from reprise.server.app import create_app, run

    app = create_app(model, settings, *loaded)
    gc.freeze()
    gc.enable()
    return run(app, settings, listener)


def _bind(settings: ServerSettings) -> socket.socket:
    """Take the port before the model loads, so that a mistake shows at once."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    # asyncio turns off Nagle's algorithm only on sockets that name TCP.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        raise InvalidValue(
            f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}. "
            "Choose another --host or --port."
        ) from error
    return listener
