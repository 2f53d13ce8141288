"""The HTTP API in front of the replicas. It has the tokenizer, and no weights."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from ray.serve.handle import DeploymentHandle

from reprise.engine.input_processor import InputProcessor
from reprise.engine.opening import load_tokenizer, open_source
from reprise.fleet import routes
from reprise.fleet.adapters import FleetCatalog
from reprise.fleet.dispatcher import FleetDispatcher
from reprise.fleet.ledger import Ledger, RemoteLedger
from reprise.fleet.pooling import RemotePooler
from reprise.fleet.registry import ReplicaRegistry
from reprise.fleet.router import Router
from reprise.fleet.routes import GatewayService
from reprise.fleet.settings import LaunchSettings
from reprise.fleet.wire import ReplicaInfo
from reprise.server.adapters import Catalog, LocalCatalog
from reprise.server.app import GENERATING_ROUTERS, build_app

TALLY_SECONDS = 2  # How far one gateway's counters may lag in another's /metrics.


def create_gateway(
    launch: LaunchSettings,
    replicas: DeploymentHandle[Any],
    info: ReplicaInfo,
    shared_ledger: DeploymentHandle[Any] | None = None,
) -> FastAPI:
    """`info` may be any replica's, since they all run the same model."""
    model, config, settings, fleet = launch
    source = open_source(model, config)
    limits = info.defaults, info.vocab_size, info.max_model_len
    tokenizer = load_tokenizer(source, config)
    processor = InputProcessor(
        config,
        tokenizer,
        *limits,
        None,
        info.layout.resumes_anywhere,
        source.spec().max_positions,
        info.vision,
    )
    router = Router(fleet.routing, config.block_size, info.layout)
    registry = ReplicaRegistry(replicas)
    ledger = RemoteLedger(launch, shared_ledger) if shared_ledger else Ledger(launch, registry)
    adapters: Catalog = LocalCatalog(info.adapters)
    if settings.allow_runtime_lora_updating:
        adapters = FleetCatalog(info.adapters, ledger.adapters)
    gateway = GatewayService(
        model=model,
        settings=settings,
        processor=processor,
        client=FleetDispatcher(registry, router),
        responses=ledger.responses,
        adapters=adapters,
        poolers={name: RemotePooler(registry, name, path, own) for name, path, own in info.poolers},
        ledger=ledger,
    )
    return build_app(gateway, _running(gateway), [*GENERATING_ROUTERS, routes.router])


@asynccontextmanager
async def _running(gateway: GatewayService) -> AsyncIterator[None]:
    async def keep_tallying() -> None:
        while True:
            await asyncio.sleep(TALLY_SECONDS)
            await gateway.tally()

    async with gateway.client.registry.running(), gateway.ledger.running():
        tallying = asyncio.create_task(keep_tallying())
        yield
        tallying.cancel()
