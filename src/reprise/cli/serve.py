"""`reprise serve`"""

import gc
import logging
import os
import threading
from functools import partial
from importlib import import_module
from typing import Annotated

from cyclopts import Group, Parameter

from reprise.config import EngineConfig
from reprise.errors import InvalidValue
from reprise.fleet.settings import FleetSettings, LaunchSettings
from reprise.server.listening import allow_many_files, bind, exit_within, heed_sigterm, run
from reprise.server.process import tune_process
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
    listener = bind(settings)
    heed_sigterm()
    tune_process()
    allow_many_files()
    config = engine or EngineConfig()
    check_served(model, config, settings)
    _require_files(settings)
    if fleet and fleet.replicas:
        from reprise.fleet.launch import serve_fleet

        return serve_fleet(LaunchSettings(model, config, settings, fleet), listener)
    log.info("Loading %s.", model)
    # Loading allocates many objects and frees few, so collecting would only slow it.
    gc.disable()
    # The web framework takes about as long to import as a small model's weights take to pack.
    importing = threading.Thread(target=import_module, args=["reprise.server.app"])
    importing.start()
    served = load_served(model, config, settings)
    importing.join()

    from reprise.server.app import create_app

    app = create_app(model, settings, served)
    gc.freeze()
    gc.enable()
    return run(
        app,
        settings,
        listener,
        on_signal=partial(exit_within, settings.shutdown_timeout + _GRACE),
        has_failed=lambda: settings.exit_on_failure and bool(app.state.service.failure),
    )


def _require_files(settings: ServerSettings) -> None:
    """These are read once the model has loaded, which can take minutes."""
    for name in filter(None, (*settings.warm, settings.ssl_certfile, settings.ssl_keyfile)):
        if not os.path.exists(os.path.expanduser(name)):
            raise InvalidValue(f"There is no file {name}. Check its path.")
