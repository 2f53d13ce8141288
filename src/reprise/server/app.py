"""Putting the application together from a loaded model and the routes."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from anyio.to_thread import current_default_thread_limiter
from fastapi import APIRouter, FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route

from reprise.engine.engine import Engine
from reprise.engine.input_processor import InputProcessor
from reprise.insight.live.tracker import MissTracker
from reprise.server import operations
from reprise.server.adapters import LocalCatalog
from reprise.server.async_engine import AsyncEngine
from reprise.server.cache_api import explain, prefixes
from reprise.server.http.access import AccessMiddleware, allowed_origins, tenants
from reprise.server.http.errors import install_error_handlers
from reprise.server.http.threads import THREADS
from reprise.server.logs.recent import RecentRequests
from reprise.server.logs.writer import RequestLog
from reprise.server.monitoring import dashboard
from reprise.server.monitoring.advisor import Advisor
from reprise.server.monitoring.metrics import Metrics
from reprise.server.monitoring.outcomes import OutcomeMiddleware
from reprise.server.monitoring.stats_log import log_recent_work
from reprise.server.next_turn import predict_next_turn
from reprise.server.pooling import AsyncPooler, run_poolers
from reprise.server.protocols import (
    adapters,
    chat,
    completions,
    embeddings,
    invocations,
    messages,
    models,
    ollama,
    reranking,
    tokenization,
)
from reprise.server.protocols.responses import routes as responses
from reprise.server.response_store import ResponseStore
from reprise.server.served import Served
from reprise.server.service import BaseService, EngineService
from reprise.server.settings import ServerSettings
from reprise.version import __version__

log = logging.getLogger(__name__)
_PROTOCOLS = completions, chat, messages, responses, ollama, invocations, tokenization, dashboard
GENERATING_ROUTERS = tuple(protocol.router for protocol in _PROTOCOLS)
_ENGINE_ROUTERS = prefixes.router, explain.router, dashboard.engine_router, adapters.router


def create_app(model: str, settings: ServerSettings, served: Served) -> FastAPI:
    if not served.generator:
        if settings.request_log or settings.warm:
            log.warning("--request-log and --warm need a model that generates, so are ignored.")
        alone = BaseService(model=model, settings=settings, poolers=_async_poolers(served, None))
        refusals = operations.refusing((*GENERATING_ROUTERS, *_ENGINE_ROUTERS))
        return build_app(alone, run_poolers(alone.poolers), [operations.pooling_router, refusals])
    service = create_service(model, settings, served)
    routers = *GENERATING_ROUTERS, *_ENGINE_ROUTERS, operations.engine_router
    return build_app(service, run_engine(service), routers)


def create_service(
    model: str, settings: ServerSettings, served: Served, rank: int = 0
) -> EngineService:
    assert served.generator
    processor, engine = served.generator
    miss_tracker = MissTracker(engine)
    engine.observers.append(miss_tracker)
    if settings.request_log:
        path = Path(settings.request_log).expanduser()
        engine.observers.append(RequestLog(path, engine, processor.max_model_len))
    metrics = Metrics(
        engine, miss_tracker, next(iter(settings.served_model_name), model), processor.max_model_len
    )
    recent = RecentRequests(engine, processor.max_model_len)
    service = EngineService(
        model=model,
        settings=settings,
        processor=processor,
        client=(client := AsyncEngine(engine)),
        poolers=_async_poolers(served, client),
        adapters=LocalCatalog(served.adapters),
        responses=ResponseStore(engine.config.cache_dir, settings.store_responses),
        http_counts=metrics.http,
        engine=engine,
        metrics=metrics,
        miss_tracker=miss_tracker,
        advisor=Advisor(recent, model, engine.config),
        rank=rank,
    )
    for name in settings.warm:
        prefixes.warm_at_start(service, Path(name).expanduser(), tenants(settings) or [""])
    if settings.compute_next_turns:
        engine.compute_next_turns(partial(predict_next_turn, processor))
    engine.observers += metrics, recent  # Only now, so that they leave out the warming.
    return service


def _async_poolers(served: Served, client: AsyncEngine | None) -> dict[str, AsyncPooler]:
    poolers: dict[str, AsyncPooler] = {}
    for names, path, pooler in served.poolers:
        poolers |= dict.fromkeys(names, AsyncPooler(pooler, path, client))
    return poolers


@asynccontextmanager
async def run_engine(service: EngineService) -> AsyncIterator[None]:
    service.client.start()
    tasks = [asyncio.create_task(_prepare_grammars(service.processor, service.engine))]
    if not service.settings.disable_log_stats:
        tasks.append(asyncio.create_task(log_recent_work(service.engine)))
    async with run_poolers(service.poolers):
        yield
    for task in tasks:
        task.cancel()
    await service.client.stop()
    service.advisor.close()


def build_app(
    service: BaseService, running: AbstractAsyncContextManager[None], routers: Iterable[APIRouter]
) -> FastAPI:
    """The routes that every server has, and `routers`. It serves within `running`."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        current_default_thread_limiter().total_tokens = THREADS
        async with running:
            yield

    # The interactive docs pages are off because they load scripts from other hosts.
    app = FastAPI(
        title="Reprise", version=__version__, lifespan=lifespan, docs_url=None, redoc_url=None
    )
    app.state.service, app.state.is_stopping = service, False
    install_error_handlers(app)
    common = embeddings.router, reranking.router, models.router, operations.router
    routers = *routers, *common, ollama.listing_router
    for router in routers:
        app.include_router(router)
    app.add_middleware(AccessMiddleware, service=service)
    if origins := allowed_origins(service.settings):
        app.add_middleware(CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"])
    routes = [own for router in routers for own in router.routes if isinstance(own, Route)]
    app.add_middleware(OutcomeMiddleware, service.settings, service.http_counts, routes)
    return app


async def _prepare_grammars(processor: InputProcessor, engine: Engine) -> None:
    """Preparing stalls every stream, so it waits until the engine is idle for half a second."""
    computed = None
    while engine.has_work or computed != engine.counts.computed:
        computed = engine.counts.computed
        await asyncio.sleep(0.5)
    with suppress(ValueError):  # A model that cannot have grammars says so when asked for one.
        await asyncio.to_thread(lambda: processor.grammars.prepare())
