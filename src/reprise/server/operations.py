"""The routes for operators and probes."""

import time
from typing import Any

from fastapi import APIRouter, HTTPException
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.responses import Response

from reprise.server.service import Served
from reprise.version import __version__

router = APIRouter()
_STARTED = int(time.time())


@router.get("/health")
@router.get("/ping")
async def health(service: Served) -> Response:
    if service.driver.failure:
        raise HTTPException(503, service.driver.failure)
    return Response()


@router.get("/version")
async def version() -> dict[str, str]:
    return {"version": __version__}


@router.get("/load")
async def load(service: Served) -> dict[str, int]:
    return {"server_load": service.driver.load}


@router.get("/metrics")
async def metrics(service: Served) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/v1/models")
async def list_models(service: Served) -> dict[str, Any]:
    return {"object": "list", "data": [await get_model(name, service) for name in service.names]}


@router.get("/v1/models/{name:path}")
async def get_model(name: str, service: Served) -> dict[str, Any]:
    service.require_model(name)
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "reprise",
        "root": service.model,
        "parent": None,
        "max_model_len": service.intake.max_model_len,
    }


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(
    service: Served, reset_running_requests: bool = False, reset_external: bool = False
) -> dict[str, bool]:
    done = await service.driver.call(lambda e: e.reset_prefix_cache(force=reset_running_requests))
    return {"success": done}
