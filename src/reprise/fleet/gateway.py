"""The HTTP API in front of the replicas. It has the tokenizer, and no weights."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from ray.serve.handle import DeploymentHandle

from reprise.engine.input_processor import InputProcessor
from reprise.engine.loader import load_tokenizer, open_source
from reprise.fleet import routes
from reprise.fleet.dispatcher import FleetDispatcher
from reprise.fleet.registry import ReplicaRegistry
from reprise.fleet.router import Router
from reprise.fleet.routes import GatewayService
from reprise.fleet.settings import LaunchSettings
from reprise.fleet.wire import ReplicaInfo
from reprise.server.app import build_app
from reprise.server.response_store import ResponseStore

log = logging.getLogger(__name__)


def create_gateway(
    launch: LaunchSettings, replicas: DeploymentHandle[Any], info: ReplicaInfo
) -> FastAPI:
    """`info` may be any replica's, since they all run the same model."""
    model, config, settings, fleet = launch
    source = open_source(model, config)
    limits = info.defaults, info.vocab_size, info.max_model_len
    tokenizer = load_tokenizer(source, config)
    processor = InputProcessor(
        config, tokenizer, *limits, None, info.layout.resumes_anywhere, source.spec().max_positions
    )
    router = Router(fleet.routing, config.block_size, info.layout)
    dispatcher = FleetDispatcher(ReplicaRegistry(replicas), router)
    responses = ResponseStore(config.cache_dir, settings.store_responses)
    gateway = GatewayService(
        model=model, settings=settings, processor=processor, client=dispatcher, responses=responses
    )
    return build_app(gateway, _polling(gateway), [routes.router])


@asynccontextmanager
async def _polling(gateway: GatewayService) -> AsyncIterator[None]:
    registry = gateway.client.registry
    await registry.poll()

    async def keep_pins() -> None:
        while True:
            await registry.joined.wait()
            registry.joined.clear()
            try:
                await gateway.renew_pins()
            except Exception:
                log.exception("A replica that has joined may lack some pins.")

    tasks = [asyncio.create_task(job) for job in (registry.keep_polling(), keep_pins())]
    yield
    for task in tasks:
        task.cancel()
