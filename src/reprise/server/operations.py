"""The routes for operators and probes."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from fastapi import APIRouter, HTTPException, Request
from msgspec.structs import asdict
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from starlette.responses import Response
from starlette.routing import Route

from reprise.engine.engine import Engine
from reprise.errors import InvalidValue
from reprise.server.async_engine import succeeded
from reprise.server.service import BaseService, BaseServiceDep, EngineServiceDep
from reprise.version import __version__

router = APIRouter()
engine_router = APIRouter()
pooling_router = APIRouter()  # For a server that has no engine to generate with.
_OTHER_MODALITIES = "/pooling", "/classify", "/v1/audio/{task}", "/v1/images/{task}"


@router.get("/health")
@router.get("/ping")
async def health(service: BaseServiceDep) -> Response:
    if failure := service.failure:
        raise HTTPException(503, failure)
    return Response()


@router.get("/version")
async def version() -> dict[str, str]:
    return {"version": __version__}


@router.get("/load")
async def load(service: BaseServiceDep) -> dict[str, int]:
    return {"server_load": service.load(service.tenant)}


@engine_router.get("/kv_event_sources")
async def kv_event_sources(service: EngineServiceDep) -> dict[str, Any]:
    events = service.engine.config.kv_events
    if events is None:
        return {}
    source = asdict(events.for_rank(service.rank))
    return {str(service.rank): source | {"replay_endpoint": source["replay_endpoint"] or None}}


@engine_router.get("/metrics")
async def metrics(service: EngineServiceDep) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@engine_router.post("/reset_prefix_cache")
async def reset_prefix_cache(
    service: EngineServiceDep, reset_running_requests: bool = False, reset_external: bool = False
) -> dict[str, bool]:
    """Every tier is reset, whatever `reset_external` says."""
    reset = partial(Engine.reset_prefix_cache, tenant=service.owner, force=reset_running_requests)
    has_reset = await succeeded(await service.call(reset))
    return {"success": has_reset and await _reset_poolers(service, reset_running_requests)}


@pooling_router.get("/metrics")
async def pooling_metrics(service: BaseServiceDep) -> Response:
    text = generate_latest(_PoolingMetrics(service))
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@pooling_router.post("/reset_prefix_cache")
async def reset_pooling(
    service: BaseServiceDep, reset_running_requests: bool = False
) -> dict[str, bool]:
    return {"success": await _reset_poolers(service, reset_running_requests)}


async def _reset_poolers(service: BaseService, force: bool) -> bool:
    poolers = dict.fromkeys(service.poolers.values())  # One may have several names.
    return all([await pooler.forget(service.owner, force) for pooler in poolers])


class _PoolingMetrics(Collector):
    def __init__(self, service: BaseService) -> None:
        self._service = service

    def collect(self) -> Iterable[Metric]:
        yield from self._service.http_counts.metrics(self._service.names[0])
        yield from PROCESS_COLLECTOR.collect()


def refusing(routers: Iterable[APIRouter]) -> APIRouter:
    """The same routes, for a server whose model cannot generate text."""

    async def refuse(service: BaseServiceDep) -> None:
        raise service.card(service.names[0]).misuse("This route needs one that generates text.")

    refusals = APIRouter(include_in_schema=False)
    for route in (own for router in routers for own in router.routes if isinstance(own, Route)):
        refusals.add_api_route(route.path, refuse, methods=route.methods)
    return refusals


async def refuse_modality(request: Request) -> None:
    raise InvalidValue(
        f"{request.scope['path']:.100} is not supported. Reprise generates text, embeds and "
        "reranks. It has no classes, vectors for each token, image generation or audio."
    )


for _path in _OTHER_MODALITIES:
    router.add_api_route(_path, refuse_modality, methods=["POST"], include_in_schema=False)
