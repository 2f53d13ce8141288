"""`reprise serve --replicas`: the replicas on Ray Serve, and the gateway in this process."""

import logging
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from reprise.backends.cpu.machine import cores_by_node, usable_cores
from reprise.engine.device import choose_device
from reprise.engine.opening import download, open_source, require_generating
from reprise.errors import InvalidValue, ModelError
from reprise.fleet.ray_isolation import isolated_environment
from reprise.fleet.settings import LaunchSettings
from reprise.models.spec import ModelSpec
from reprise.server.listening import run

log = logging.getLogger(__name__)
_STOP_SECONDS = 30  # For Ray to stop the replicas, beyond the time that it gives them.
_RAY_DEFAULTS = {
    "PYTHONWARNINGS": "ignore:This API is deprecated",  # Serve says so of its own calls.
    "RAY_DEDUP_LOGS": "0",  # Or it holds back what a second replica says.
    "RAY_worker_niceness": "0",  # Or anything else on the machine comes first.
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",  # Ours never blocks.
}


def serve_fleet(launch: LaunchSettings, listener: socket.socket) -> None:
    if not find_spec("ray"):
        raise InvalidValue("--replicas needs Ray. In Reprise's folder, run `pip install '.[ray]'`.")
    model, config, settings, fleet = launch
    launch.check_event_ports()
    # What is wrong with the model is better said here, once, than by each replica.
    source = open_source(model, config)
    require_generating(source, config)
    spec = source.spec()
    assert fleet.replicas
    if not fleet.ray_address:
        download(source, config, fleet.replicas)
    with _cluster(fleet.ray_address) as (nodes, options):
        import ray
        from ray import serve

        from reprise.fleet.application import replicas
        from reprise.fleet.gateway import create_gateway

        launch = _on_device(launch, spec, int(ray.cluster_resources().get("GPU", 0)))
        cpus = _cpus_each(nodes, fleet.replicas)
        cores = [] if fleet.ray_address else _cores_each(max(1, int(cpus)))
        name = f"reprise-{socket.gethostname()}-{listener.getsockname()[1]}"
        log.info("Starting %d replicas, each with %g of the cores.", fleet.replicas, cpus)
        try:
            application = replicas(launch, cores, num_cpus=cpus, **options)
            try:
                handle = serve.run(application, name=name, route_prefix=None)
            except RuntimeError as error:
                reason = str(error).strip().splitlines()[-1]
                raise ModelError(f"The replicas did not start. {reason}") from error
            run(create_gateway(launch, handle, handle.info.remote().result()), settings, listener)
        finally:
            _within(settings.shutdown_timeout + _STOP_SECONDS, partial(serve.delete, name))


def _on_device(launch: LaunchSettings, spec: ModelSpec, gpus: int) -> LaunchSettings:
    """Settle on one device for all the replicas. On cuda, each gets a GPU of its own."""
    config, replicas = launch.engine, launch.fleet.replicas or 1
    remote_gpus = gpus if launch.fleet.ray_address else None
    config = replace(config, device=choose_device(spec, config, remote_gpus))
    if config.device == "cuda" and gpus < replicas:
        raise InvalidValue(
            f"Each replica needs a GPU, and Ray has {gpus} for {replicas}. Lower --replicas, or "
            "use --device cpu."
        )
    return launch._replace(engine=config)


def _within(seconds: float, call: Callable[[], object]) -> None:
    """A call to a Ray that has died never returns."""
    calling = threading.Thread(target=call, daemon=True)
    calling.start()
    calling.join(seconds)


@contextmanager
def _sigterm_blocked() -> Iterator[None]:
    """Processes that start meanwhile inherit this, and Ray blocks SIGINT in them itself.

    So when a terminal or systemd signals them all, Ray runs on while the gateway drains.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _cluster(address: str | None) -> Iterator[tuple[list[float], dict[str, Any]]]:
    """Each node's cores, and the options of a replica's actor."""
    home = {"HOME": str(Path.home())}
    os.environ.update(_RAY_DEFAULTS | dict(os.environ))
    with tempfile.TemporaryDirectory() as scratch:
        if not address:
            os.environ.update(isolated_environment(Path(scratch)))
        import ray
        from ray import serve

        local: dict[str, Any] = {"num_cpus": usable_cores(), "include_dashboard": False}
        local["object_store_memory"] = 2**28  # Only tokens pass through it.
        try:
            with _sigterm_blocked():
                options = {} if address else local
                ray.init(address or "local", logging_level=logging.WARNING, **options)
        except (ConnectionError, ValueError) as error:
            raise InvalidValue(f"Cannot reach Ray at {address or 'home'}: {error}") from error
        os.environ.update(home)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Ray's own handler aborts.
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno > logging.INFO)
        try:
            serve.start(proxy_location="Disabled", logging_config={"log_level": "WARNING"})
            nodes = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]
            yield nodes, {} if address else {"runtime_env": {"env_vars": home}}
        finally:
            ray.shutdown()


def _cpus_each(nodes: list[float], replicas: int) -> float:
    """The most that lets them all fit. Less than one, where they outnumber the cores."""
    sizes = (*range(int(max(nodes)), 0, -1), *(n / 100 for n in range(99, 0, -1)))
    return next((s for s in sizes if sum(node // s for node in nodes) >= replicas), 0)


def _cores_each(count: int) -> list[list[int]]:
    """Neighbours by NUMA node. Under a CPU quota, no core is ours alone."""
    cores = [core for node in cores_by_node().values() for core in node]
    starts = range(0, len(cores) - count + 1, count) if len(cores) == usable_cores() else ()
    return [[cpu for core in cores[start : start + count] for cpu in core] for start in starts]
