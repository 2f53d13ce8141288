"""A fleet's settings, and all the settings of one launch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from reprise.config import EngineConfig
from reprise.errors import InvalidValue
from reprise.fleet.rule import Routing
from reprise.server.options import Options, build_settings, read_mapping
from reprise.server.served import check_served
from reprise.server.settings import ServerSettings
from reprise.validation import require_declared_choices, require_integer


@dataclass(frozen=True, kw_only=True)
class FleetSettings:
    replicas: int | None = None
    """Run this many copies of the model on Ray Serve. Needs the extra `ray`."""
    ray_address: str | None = None
    """A Ray cluster that this machine is part of, or auto. By default a local Ray is started."""
    routing: Routing = "cache-aware"
    """How a request's replica is chosen."""

    def __post_init__(self) -> None:
        require_declared_choices(self)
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

    @classmethod
    def from_options(cls, options: Options) -> Self:
        """The command line, a --config file and a Ray Serve config all end up here."""
        return cls(*build_settings(options, EngineConfig, ServerSettings, FleetSettings))

    def check_event_ports(self) -> None:
        if events := self.engine.kv_events:
            each = [events.for_rank(rank) for rank in range(self.fleet.replicas or 1)]
            if {own.endpoint for own in each} & {own.replay_endpoint for own in each}:
                raise InvalidValue(
                    "Each replica adds its number to the ports of kv_events_config, so these would "
                    f"collide. Put endpoint and replay_endpoint {len(each)} or more apart."
                )


def read_serve_args(args: Mapping[str, Any]) -> LaunchSettings:
    """Read the `args` of a Ray Serve config, which are spelled as in a --config file."""
    options = {"replicas": 1} | read_mapping(args.items())
    if not isinstance(options.get("model"), str):
        raise InvalidValue("args needs model: a Hugging Face name, or a folder on every node.")
    if "ssl_certfile" in options:  # Ray's proxy does the listening, and would serve plain HTTP.
        raise InvalidValue("ssl_certfile has no effect in args. Put it in Ray's http_options.")
    # GPUs are requested from Ray before any node is known, so auto cannot look for one.
    if options.get("device", "auto") == "auto":
        options["device"] = "cpu"
    launch = LaunchSettings.from_options(options)
    launch.check_event_ports()
    check_served(launch.model, launch.engine, launch.server)
    return launch
