"""The Ray Serve deployments."""

import logging
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from reprise.fleet.gateway import create_gateway
from reprise.fleet.ray_isolation import keep_replica_on_loopback
from reprise.fleet.replica import Replica
from reprise.fleet.settings import LaunchSettings
from reprise.server.gil import switch_threads_quickly

# Each engine has its own queue, so Ray should never hold a request back.
_UNBOUNDED = 1_000_000


class NamedReplicaRouter(RequestRouter):
    """Sends a call to the replica that its argument `to` names. If that is gone, any will do."""

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        name = pending_request and pending_request.kwargs.get("to")
        named = [own for own in candidate_replicas if own.replica_id.unique_id == name]
        return [named or candidate_replicas]


class ServedReplica(Replica):
    async def __init__(self, launch: LaunchSettings, cores: list[list[int]]) -> None:  # type: ignore[misc]
        context = serve.get_replica_context()
        logging.basicConfig(format="%(levelname)s %(message)s")
        logging.getLogger("reprise").setLevel(logging.INFO)
        switch_threads_quickly()
        cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)
        if ray.util.get_node_ip_address() == "127.0.0.1":
            keep_replica_on_loopback()
        own = cores[context.rank.local_rank % len(cores)] if cores else []
        await self.start(launch, context.replica_tag, context.rank.rank, cpus, own)

    async def __del__(self) -> None:
        await self.stop()


@serve.ingress()
class ServedGateway:
    async def __init__(self, launch: LaunchSettings, replicas: DeploymentHandle[Any]) -> None:  # type: ignore[misc]
        self._gateway = create_gateway(launch, replicas, await replicas.info.remote())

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
        health_check_period_s=2,
        health_check_timeout_s=10,  # Ray replaces a replica that misses three in a row.
        **_common(launch),
    )
    return deployment(ServedReplica).bind(launch, cores)


def application(launch: LaunchSettings) -> serve.Application:
    options = {"ray_actor_options": {"num_cpus": 0}, **_common(launch)}
    deployment = serve.deployment(name="Gateway", **options)
    return deployment(ServedGateway).bind(launch, replicas(launch, []))


def _common(launch: LaunchSettings) -> dict[str, Any]:
    return {
        "max_ongoing_requests": _UNBOUNDED,
        "graceful_shutdown_timeout_s": launch.server.shutdown_timeout,
        "graceful_shutdown_wait_loop_s": 0.2,
        "logging_config": {"enable_access_log": False},
    }
