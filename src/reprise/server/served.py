"""Loading all that a server offers: the main model, its adapters, and pooling models beside it."""

from typing import NamedTuple

from reprise.config import EngineConfig
from reprise.engine.engine import Engine
from reprise.engine.input_processor import InputProcessor
from reprise.errors import InvalidValue
from reprise.models.adapters.reader import Adapter
from reprise.pooling.loader import load_any, load_beside
from reprise.pooling.pooler import Pooler
from reprise.server.settings import ServerSettings


class ServedPooler(NamedTuple):
    names: tuple[str, ...]
    path: str
    pooler: Pooler


class Served(NamedTuple):
    generator: tuple[InputProcessor, Engine] | None
    adapters: tuple[Adapter, ...] = ()
    poolers: tuple[ServedPooler, ...] = ()


def check_served(model: str, config: EngineConfig, settings: ServerSettings) -> None:
    """What can be said before any model loads."""
    if (settings.lora_modules or settings.allow_runtime_lora_updating) and not config.enable_lora:
        name = "lora_modules" if settings.lora_modules else "allow_runtime_lora_updating"
        raise InvalidValue(f"{name} needs --enable-lora. Add that.", name)
    taken = {*(settings.served_model_name or [model])}
    for name, _ in (*settings.adapter_paths, *settings.pooling_paths):
        if name in taken:
            raise InvalidValue(f"Two models are named {name}. Give one another name, as NAME=PATH.")
        taken.add(name)


def load_served(
    model: str, config: EngineConfig, settings: ServerSettings, rank: int = 0, share: float = 1
) -> Served:
    # These come first, since the main model's cache takes whatever memory is left.
    beside = [
        ServedPooler((name,), path, load_beside(path, config))
        for name, path in settings.pooling_paths
    ]
    generator, pooler = load_any(model, config, rank, share)
    main = [ServedPooler(settings.served_model_name or (model,), model, pooler)] if pooler else []
    adapters = []
    for name, path in settings.adapter_paths:
        assert generator
        adapters.append(generator[0].adapter_reader.read(name, path))
    return Served(generator, tuple(adapters), (*main, *beside))
