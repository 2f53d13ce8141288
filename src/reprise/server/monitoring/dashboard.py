"""/dashboard: a static page, and the figures that it asks for with the user's key."""

import heapq
import time
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

from pydantic import Field
from starlette.responses import HTMLResponse

from reprise.cache.labels import Namespace
from reprise.engine.engine import Engine
from reprise.insight.excerpts import excerpt
from reprise.insight.live.traffic import LONGEST_WINDOW, Counts, Miss, Prefix, in_periods, summary
from reprise.insight.reports.pages import render
from reprise.server.http.json_io import Json, json_router
from reprise.server.http.threads import in_thread
from reprise.server.monitoring.advisor import Advice, combined
from reprise.server.protocols.body import Body
from reprise.server.service import EngineService, EngineServiceDep

router = json_router()
engine_router = json_router()
_ROWS = 10
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'"
)


class View(Body):
    """Counts cover all of a tenant's salts. Text is shown for one, which the caller must know."""

    seconds: Annotated[float, Field(gt=0, le=LONGEST_WINDOW)] = 900
    cache_salt: str | None = None
    wants_advice: bool = False  # Which takes a process, unlike the figures.


class Figures(NamedTuple):
    """One engine's figures. `combine` adds up those of a fleet."""

    periods: list[Counts]
    seconds_saved: float | None  # None until it has timed a prefill.
    stores: dict[str, dict[str, int]]
    prefixes: list[dict[str, Any]]
    misses: list[dict[str, Any]]
    advice: Advice


@router.get("/dashboard", include_in_schema=False)
@router.get("/dashboard/", include_in_schema=False)
def dashboard() -> HTMLResponse:
    return HTMLResponse(render("dashboard.html"), headers={"Content-Security-Policy": _POLICY})


@engine_router.post("/dashboard/data", include_in_schema=False)
async def data(view: View, service: EngineServiceDep) -> Json:
    engines = [await figures(view, service)]
    return Json(await in_thread(combine, service.names[0], engines))


async def figures(view: View, service: EngineService) -> Figures:
    snapshot = await service.call(lambda engine: _Snapshot(engine, service, view))
    return await in_thread(snapshot.figures)


def combine(model: str, engines: list[Figures]) -> dict[str, Any]:
    periods = [sum(same, Counts()) for same in zip(*(own.periods for own in engines), strict=True)]
    prefixes = [prefix for own in engines for prefix in own.prefixes]
    misses = [miss for own in engines for miss in own.misses]
    saved = [own.seconds_saved for own in engines if own.seconds_saved is not None]
    return summary(periods) | {
        "model": model,
        "prefill_seconds_saved": sum(saved) if saved else None,
        "stores": {
            name: {kind: sum(own.stores[name][kind] for own in engines) for kind in store}
            for name, store in engines[0].stores.items()
        },
        "prefixes": heapq.nlargest(_ROWS, prefixes, key=lambda prefix: prefix["saved"]),
        "misses": heapq.nlargest(_ROWS, misses, key=lambda miss: miss["time"]),
        "advice": combined([own.advice for own in engines])._asdict(),
    }


class _Snapshot:
    """It is copied on the engine's thread, and the slow work on it is done on another."""

    def __init__(self, engine: Engine, service: EngineService, view: View) -> None:
        self._service, self._seconds, self._now = service, view.seconds, time.time()
        traffic = service.miss_tracker.traffic[service.tenant]
        base, since = Namespace(service.realm, view.cache_salt), self._now - view.seconds
        adapters = service.adapters.listed().values()
        roots = {base.root, *(base._replace(adapter=own.digest).root for own in adapters)}

        def is_shown(item: Miss | Prefix) -> bool:
            return item.root in roots and item.time >= since

        self._advice = Advice()
        if view.wants_advice and engine.tokenizer:
            self._advice = service.advisor.advice(service.tenant, base.root, since)
        self._ticks: list[tuple[int, Counts]] = traffic.ticks()
        self._misses = list(filter(is_shown, reversed(traffic.misses)))[:_ROWS]
        prefixes = filter(is_shown, traffic.prefixes.values())
        self._prefixes = list(map(replace, heapq.nlargest(_ROWS, prefixes, lambda p: p.saved)))
        pool, size = engine.scheduler.pool, engine.config.block_size
        alone = service.owner is None or len(service.settings.api_key) < 2
        blocks = pool.cached if alone else len(pool.labels(service.owner))
        self._pool = {"tokens": blocks * size}
        only_blocks = pool.layout.resumes_anywhere  # Windows and states are not counted by tenant.
        if alone or only_blocks:
            filled = blocks if only_blocks else pool.filled
            self._pool |= {"filled": filled * size, "capacity": pool.capacity * size}
            self._pool["is_share"] = not alone

    def figures(self) -> Figures:
        periods = in_periods(self._ticks, self._now, self._seconds)
        engine, tenant = self._service.engine, self._service.tenant
        counts, tiers = engine.counts, engine.tiers
        stores: dict[str, dict[str, int]] = {"memory": self._pool}
        stores |= {tier.name: {} for tier in tiers or ()}
        if tiers and tiers.disk:
            own = self._service.realm, tiers.space
            blocks = sum(s.blocks for s in tiers.partitions() if (s.realm, s.space) == own)
            stores["disk"] = {"tokens": blocks * tiers.space.block_size}
        timed, seconds = counts.prefilled[tenant], counts.prefill_microseconds[tenant] / 1e6
        seconds_saved = summary(periods)["cached_tokens"] * seconds / timed if timed else None
        prefixes = list(map(self._prefix, self._prefixes))
        names = "time", "prompt_tokens", "cached_tokens", "reason"
        misses = [{n: getattr(m, n) for n in names} | m.context._asdict() for m in self._misses]
        return Figures(periods, seconds_saved, stores, prefixes, misses, self._advice)

    def _prefix(self, prefix: Prefix) -> dict[str, Any]:
        tokenizer = self._service.engine.tokenizer
        has_gap = prefix.tokens > len(prefix.head) + len(prefix.tail)
        runs = (prefix.head, prefix.tail) if has_gap else (prefix.head + prefix.tail,)
        text = tokenizer and " … ".join(excerpt(tokenizer, run) for run in runs)
        return {"tokens": prefix.tokens, "hits": prefix.hits, "saved": prefix.saved, "text": text}
