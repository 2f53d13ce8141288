"""A fleet's settings."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, TypeVar, get_args

from reprise.compat import check_vllm_options
from reprise.config import EngineConfig
from reprise.errors import InvalidValue
from reprise.fleet.rule import Routing
from reprise.server.settings import ServerSettings, api_keys
from reprise.validation import require_choice, require_integer

_T = TypeVar("_T", EngineConfig, ServerSettings, "FleetSettings")


@dataclass(frozen=True, kw_only=True)
class FleetSettings:
    replicas: int | None = None
    """Run so many copies of the model on Ray Serve. Needs the extra `ray`."""
    ray_address: str | None = None
    """A Ray cluster that this machine is part of, or auto. By default a local Ray is started."""
    routing: Routing = "cache-aware"
    """How a request's replica is chosen."""

    def __post_init__(self) -> None:
        require_choice("routing", self.routing, get_args(Routing))
        if self.replicas is not None:
            require_integer("replicas", self.replicas, 1, 10_000)
        elif self.ray_address or self.routing != "cache-aware":
            name = "ray_address" if self.ray_address else "routing"
            raise InvalidValue(f"{name} needs --replicas. Add that.", name)


class LaunchSettings(NamedTuple):
    model: str
    engine: EngineConfig
    server: ServerSettings
    fleet: FleetSettings

    def check_event_ports(self) -> None:
        if events := self.engine.kv_events:
            each = [events.for_rank(rank) for rank in range(self.fleet.replicas or 1)]
            if {own.endpoint for own in each} & {own.replay_endpoint for own in each}:
                raise InvalidValue(
                    "Each replica adds its number to the ports of kv_events_config, so these would "
                    f"collide. Put endpoint and replay_endpoint {len(each)} or more apart."
                )


def read_serve_args(args: Mapping[str, Any]) -> LaunchSettings:
    """From the `args` of a Serve config, which are spelled as in a --config file."""
    options = {name.lstrip("-").replace("-", "_").lower(): value for name, value in args.items()}
    if not isinstance(model := options.pop("model", None), str):
        raise InvalidValue("args needs model: a Hugging Face name, or a folder on every node.")
    options["api_key"] = api_keys(options)
    options.setdefault("replicas", 1)
    # GPUs are asked of Ray before any node is known, so they have to be named.
    if options.get("device") in (None, "auto"):
        options["device"] = "cpu"
    own = _take(EngineConfig, options), _take(ServerSettings, options)
    launch = LaunchSettings(model, *own, _take(FleetSettings, options))
    check_vllm_options(options, model)
    launch.check_event_ports()
    return launch


def _take(kind: type[_T], options: dict[str, Any]) -> _T:
    taken: dict[str, Any] = {}
    for field in fields(kind):
        if (value := options.pop(field.name, None)) is None:
            continue
        if isinstance(field.default, tuple):
            value = tuple(map(str, value if isinstance(value, list | tuple) else [value]))
        taken[field.name] = json.dumps(value) if isinstance(value, dict) else value
    return kind(**taken)
