"""The HTTP API in front of the replicas. It has the tokenizer, and no weights."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from ray.serve.handle import DeploymentHandle

from reprise.engine.intake import Intake
from reprise.engine.loader import load_tokenizer
from reprise.fleet import routes
from reprise.fleet.dispatcher import FleetDispatcher
from reprise.fleet.roster import Roster
from reprise.fleet.router import Router
from reprise.fleet.routes import Gateway
from reprise.fleet.settings import LaunchSettings
from reprise.fleet.wire import Card
from reprise.models.hub import locate
from reprise.server.app import assemble

log = logging.getLogger(__name__)


def create_gateway(launch: LaunchSettings, replicas: DeploymentHandle[Any], card: Card) -> FastAPI:
    """`card` is any replica's."""
    model, config, settings, fleet = launch
    folder = locate(model, config.revision, config.download_dir, weights=False)
    limits = card.defaults, card.vocab_size, card.max_model_len
    intake = Intake(config, load_tokenizer(folder, config), *limits, hybrid=card.layout.is_hybrid)
    router = Router(fleet.routing, config.block_size, card.layout)
    dispatcher = FleetDispatcher(Roster(replicas), router)
    gateway = Gateway(model=model, settings=settings, intake=intake, driver=dispatcher)
    return assemble(gateway, _polling(gateway), [routes.router])


@asynccontextmanager
async def _polling(gateway: Gateway) -> AsyncIterator[None]:
    roster = gateway.driver.roster
    await roster.poll()

    async def keep_pins() -> None:
        while True:
            await roster.joined.wait()
            roster.joined.clear()
            try:
                await gateway.renew_pins()
            except Exception:
                log.exception("A replica that has joined may lack some pins.")

    chores = [asyncio.create_task(chore) for chore in (roster.keep_polling(), keep_pins())]
    yield
    for chore in chores:
        chore.cancel()
