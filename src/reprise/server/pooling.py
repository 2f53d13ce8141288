"""Running pooling models for callers on the event loop. Tenants take turns, a chunk each."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Protocol

from reprise.engine.engine import Engine
from reprise.pooling.job import Job, PoolerInfo, Result
from reprise.pooling.pooler import Chunk, DecoderModel, Pooler, Work
from reprise.server.async_engine import AsyncEngine, succeeded
from reprise.server.http.threads import in_thread
from reprise.server.stream import Stream


class PoolerClient(Protocol):
    """The model may be in this process, or in a fleet."""

    info: PoolerInfo
    path: str

    @property
    def failure(self) -> str | None: ...

    async def run(self, job: Job) -> list[Result]: ...

    async def forget(self, owner: str | None, force: bool) -> bool:
        """Empty a tenant's cache, or everybody's. False if that has failed."""


class AsyncPooler:
    def __init__(self, pooler: Pooler, path: str, main: AsyncEngine | None) -> None:
        """`main` drives the engine that generates text, which may be this model's too."""
        self.info, self.path = pooler.info, path
        self._pooler, self._own_client, self._client = pooler, None, main
        if isinstance(pooler.model, DecoderModel) and not (
            main and main.drives(pooler.model.engine)
        ):
            self._own_client = self._client = AsyncEngine(pooler.model.engine)
        self._thread = ThreadPoolExecutor(1, "encoder")
        self._turns = defaultdict[str, asyncio.Lock](asyncio.Lock)

    @property
    def failure(self) -> str | None:
        return self._client.failure if self._client else None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        if self._own_client:
            self._own_client.start()
        yield
        self._thread.shutdown(wait=False, cancel_futures=True)
        if self._own_client:
            await self._own_client.stop()

    async def run(self, job: Job) -> list[Result]:
        work = await in_thread(Work, self._pooler, job)
        for chunk in work.chunks():
            if isinstance(model := self._pooler.model, DecoderModel):
                await in_thread(work.finish, chunk, await self._decode(model, chunk, job))
                continue
            async with self._turns[job.tenant]:  # So each tenant has one chunk in the queue.
                await asyncio.wrap_future(self._thread.submit(work.compute, chunk))
        return work.results()

    async def forget(self, owner: str | None, force: bool) -> bool:
        store, own = self._pooler.store, self._own_client
        reset = partial(Engine.reset_prefix_cache, tenant=owner, force=force)
        has_reset = not own or await succeeded(await own.call(owner or "", reset))
        return has_reset and (not store or await in_thread(store.forget, owner or ""))

    async def _decode(self, model: DecoderModel, chunk: Chunk, job: Job) -> list[Result]:
        assert self._client
        requests, deltas = await in_thread(model.requests, list(chunk.values()), job), []
        with self._client.open(stream := Stream(requests)):
            while stream.is_open:
                deltas += await stream.take()
        return model.results(requests, deltas)


@asynccontextmanager
async def run_poolers(poolers: Mapping[str, PoolerClient]) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        for pooler in dict.fromkeys(poolers.values()):  # One may have several names.
            if isinstance(pooler, AsyncPooler):
                await stack.enter_async_context(pooler.running())
        yield
