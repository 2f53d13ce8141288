"""The application, and running it."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI

from reprise.engine.engine import Engine
from reprise.engine.intake import Intake
from reprise.server import chat, completions, operations
from reprise.server.driver import Driver
from reprise.server.errors import install_error_handlers
from reprise.server.heartbeat import log_recent_work
from reprise.server.metrics import Metrics
from reprise.server.service import Service
from reprise.server.settings import ServerSettings
from reprise.version import __version__


def create_app(model: str, settings: ServerSettings, intake: Intake, engine: Engine) -> FastAPI:
    metrics = Metrics(engine, next(iter(settings.served_model_name), model))
    driver = Driver(engine, metrics)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        driver.start()
        heartbeat = asyncio.create_task(log_recent_work(engine))
        if settings.disable_log_stats:
            heartbeat.cancel()
        yield
        heartbeat.cancel()
        await driver.stop()

    # The interactive docs pages are off because they load scripts from other hosts.
    app = FastAPI(
        title="Reprise", version=__version__, lifespan=lifespan, docs_url=None, redoc_url=None
    )
    app.state.service = Service(model, settings, intake, driver, metrics)
    install_error_handlers(app)
    for protocol in (completions, chat, operations):
        app.include_router(protocol.router)
    return app


def run(app: FastAPI, listener: socket.socket) -> None:
    config = uvicorn.Config(
        app, log_config=None, access_log=False, ws="none", timeout_keep_alive=75
    )
    uvicorn.Server(config).run([listener])
