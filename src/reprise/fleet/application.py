"""The Ray Serve deployments."""

import logging
from contextlib import AsyncExitStack
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from reprise.fleet.calls import UNBOUNDED, NamedReplicaRouter
from reprise.fleet.gateway import create_gateway
from reprise.fleet.ledger import Ledger
from reprise.fleet.ray_isolation import keep_replica_on_loopback
from reprise.fleet.registry import ReplicaRegistry
from reprise.fleet.replica import Replica
from reprise.fleet.settings import LaunchSettings
from reprise.server.process import tune_process


class ServedReplica(Replica):
    async def __init__(self, launch: LaunchSettings, cores: list[list[int]]) -> None:  # type: ignore[misc]
        context = serve.get_replica_context()
        _prepare_process()
        cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)
        own = cores[context.rank.local_rank % len(cores)] if cores else []
        await self.start(launch, context.replica_tag, context.rank.rank, cpus, own)

    async def __del__(self) -> None:
        await self.stop()


class ServedLedger(Ledger):
    async def __init__(self, launch: LaunchSettings, replicas: DeploymentHandle[Any]) -> None:  # type: ignore[misc]
        _prepare_process()
        super().__init__(launch, registry := ReplicaRegistry(replicas))
        self._running = AsyncExitStack()
        await self._running.enter_async_context(registry.running())
        await self._running.enter_async_context(self.running())

    async def __del__(self) -> None:
        await self._running.aclose()


@serve.ingress()
class ServedGateway:
    async def __init__(  # type: ignore[misc]
        self, launch: LaunchSettings, replicas: DeploymentHandle[Any], ledger: DeploymentHandle[Any]
    ) -> None:
        _prepare_process()
        self._gateway = create_gateway(launch, replicas, await replicas.info.remote(), ledger)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._gateway


def replicas(
    launch: LaunchSettings, cores: list[list[int]], **actor_options: Any
) -> serve.Application:
    """`cores` has a set of cores for each replica, or is empty if they should not be bound."""
    deployment = serve.deployment(
        name="Replica",
        num_replicas=launch.fleet.replicas,
        request_router_config={"request_router_class": NamedReplicaRouter},
        ray_actor_options={"num_gpus": int(launch.engine.device == "cuda"), **actor_options},
        **_common(launch),
    )
    return deployment(ServedReplica).bind(launch, cores)


def application(launch: LaunchSettings) -> serve.Application:
    options = {"ray_actor_options": {"num_cpus": 0}, **_common(launch)}
    engines = replicas(launch, [])
    ledger = serve.deployment(name="Ledger", **options)(ServedLedger).bind(launch, engines)
    return serve.deployment(name="Gateway", **options)(ServedGateway).bind(launch, engines, ledger)


def _prepare_process() -> None:
    logging.basicConfig(format="%(levelname)s %(message)s")
    logging.getLogger("reprise").setLevel(logging.INFO)
    tune_process()
    if ray.util.get_node_ip_address() == "127.0.0.1":
        keep_replica_on_loopback()


def _common(launch: LaunchSettings) -> dict[str, Any]:
    return {
        "max_ongoing_requests": UNBOUNDED,
        "graceful_shutdown_timeout_s": launch.server.shutdown_timeout,
        "graceful_shutdown_wait_loop_s": 0.2,
        "health_check_period_s": 2,
        "health_check_timeout_s": 10,  # Ray replaces a process that misses three in a row.
        "logging_config": {"enable_access_log": False},
    }
