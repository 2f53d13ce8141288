"""The gateway's routes that call a single server's route on every replica and merge the answers."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from fastapi import Depends, HTTPException
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from reprise.fleet.dispatcher import REPLICA_HEADER, FleetDispatcher
from reprise.fleet.wire import ReplicaInfo
from reprise.server import operations
from reprise.server.cache_api import explain, prefixes
from reprise.server.cache_api.prefixes import ChosenBody, PrefixBody
from reprise.server.http.json_io import Json, json_router
from reprise.server.monitoring import dashboard
from reprise.server.protocols.body import Object
from reprise.server.protocols.detection import parse_body
from reprise.server.protocols.responses.body import ResponsesBody
from reprise.server.service import EngineService, Service, service_of

router = json_router()


@dataclass(frozen=True, kw_only=True)
class GatewayService(Service):
    client: FleetDispatcher
    # What was pinned through this gateway and until when, by tenant and id.
    pins: dict[tuple[str, str], tuple[PrefixBody, float]] = field(default_factory=dict)
    pin_lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # So a renewal cannot undo a drop.

    async def ask(
        self, route: Callable[..., Awaitable[Any]], **arguments: Any
    ) -> list[tuple[ReplicaInfo, Any]]:
        """Call a route on every replica. An error is raised, except a 404 from only some."""
        answers = await self.client.registry.call_all(route, self.tenant, arguments)
        results = [(info, answer) for info, answer in answers if not isinstance(answer, Exception)]
        for _, error in answers:
            not_found = isinstance(error, HTTPException) and error.status_code == 404
            if isinstance(error, Exception) and not (results and not_found):
                raise error
        if not results:
            raise HTTPException(503, "No replica is running.", {"Retry-After": "1"})
        return results

    async def renew_pins(self) -> None:
        """Pin everything again, for a replica that has joined. For the others it is a hit."""
        self.expire_pins()
        for key in list(self.pins):
            async with self.pin_lock:
                if key in self.pins:  # It may have been removed while this loop waited.
                    body, until = self.pins[key]
                    again = body.model_copy(update={"ttl": until - time.time()})
                    await self.client.registry.call_all(prefixes.warm, key[0], {"body": again})

    async def pins_in_place(self) -> set[tuple[str, str]]:
        """Those of `own_pins` that some replica still has."""
        return {
            (tenant, prefix["id"])
            for tenant in {tenant for tenant, _ in self.own_pins()}
            for prefix in (await list_prefixes(replace(self, tenant=tenant)))["prefixes"]
            if prefix["pinned_until"]
        }

    def own_pins(self) -> list[tuple[str, str]]:
        """The pins in this tenant's cache, which all tenants may share."""
        self.expire_pins()
        return [key for key in self.pins if self.owner in (None, key[0])]

    def expire_pins(self) -> None:
        for key in [key for key, (_, until) in self.pins.items() if until <= time.time()]:
            del self.pins[key]


GatewayDep = Annotated[GatewayService, Depends(service_of)]


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(
    fleet: GatewayDep, reset_running_requests: bool = False, reset_external: bool = False
) -> dict[str, bool]:
    route = operations.reset_prefix_cache
    outcome = _all_succeeded(await fleet.ask(route, reset_running_requests=reset_running_requests))
    if outcome["success"]:
        for key in fleet.own_pins():
            del fleet.pins[key]
    return outcome


@router.post("/v1/cache/warm")
async def warm(body: PrefixBody, fleet: GatewayDep) -> dict[str, Any]:
    answers = [answer for _, answer in await fleet.ask(prefixes.warm, body=body)]
    coldest: dict[str, Any] = min(answers, key=lambda answer: answer["cached_tokens"])
    if coldest["pinned_until"]:
        fleet.expire_pins()
        fleet.pins[fleet.tenant, coldest["id"]] = body, coldest["pinned_until"]
    return coldest


@router.post("/v1/cache/pin")
async def pin(body: PrefixBody, fleet: GatewayDep) -> dict[str, Any]:
    return await warm(body.with_ttl(), fleet)


@router.post("/v1/cache/unpin")
async def unpin(body: ChosenBody, fleet: GatewayDep) -> dict[str, bool]:
    fleet.pins.pop((fleet.tenant, body.id), None)
    return _all_succeeded(await fleet.ask(prefixes.unpin, body=body))


@router.post("/v1/cache/drop")
async def drop(body: ChosenBody, fleet: GatewayDep) -> dict[str, bool]:
    async with fleet.pin_lock:
        # Dropping a prefix removes the pins that extend it, and only the replicas know which.
        before = await fleet.pins_in_place()
        fleet.pins.pop((fleet.tenant, body.id), None)
        outcome = _all_succeeded(await fleet.ask(prefixes.drop, body=body))
        for key in before - await fleet.pins_in_place():
            fleet.pins.pop(key, None)
    return outcome


@router.get("/v1/cache")
async def list_prefixes(fleet: GatewayDep) -> dict[str, Any]:
    listings = await fleet.ask(prefixes.list_prefixes)
    joined: dict[tuple[str, str | None], Object] = {}
    for info, listing in listings:
        for own in listing["prefixes"]:
            prefix = joined.setdefault((own["id"], own["other_arithmetic"]), own | {"replicas": []})
            prefix["replicas"].append(info.name)
            prefix["tiers"] = list(dict.fromkeys(prefix["tiers"] + own["tiers"]))
            prefix["pinned_until"] = prefix["pinned_until"] or own["pinned_until"]
    return {
        "prefixes": sorted(joined.values(), key=lambda prefix: -prefix["tokens"]),
        "pinned_tokens": max(listing["pinned_tokens"] for _, listing in listings),
        "pin_quota": min(listing["pin_quota"] for _, listing in listings),
    }


@router.post("/v1/cache/explain")
async def explain_best(fields: Object, fleet: GatewayDep) -> Json:
    """The answer of the replica with the longest hit or, in a tie, the least unseen text."""
    # Stored responses are the gateway's, so the replicas get what the body refers to.
    if isinstance(body := await asyncio.to_thread(parse_body, fields), ResponsesBody):
        fields = fields | (await asyncio.to_thread(body.resolved, fleet)).own_history()
    info, best = max(
        await fleet.ask(explain.explain, fields=fields),
        key=lambda own: (own[1]["cached_tokens"], -own[1]["missed_tokens"].get("first_seen", 0)),
    )
    return Json(best, headers={REPLICA_HEADER: info.name})


@router.post("/dashboard/data", include_in_schema=False)
async def dashboard_data(view: dashboard.View, fleet: GatewayDep) -> Json:
    figures = [own for _, own in await fleet.ask(dashboard.figures, view=view)]
    return Json(await asyncio.to_thread(dashboard.combine, fleet.names[0], figures))


@router.get("/kv_event_sources")
async def kv_event_sources(fleet: GatewayDep) -> dict[str, Any]:
    answers = await fleet.ask(operations.kv_event_sources)
    return {rank: source for _, sources in answers for rank, source in sources.items()}


@router.get("/metrics")
async def metrics(fleet: GatewayDep) -> Response:
    collected = await fleet.client.registry.call_all(_collect, "", {})
    own = list(fleet.http_counts.metrics(fleet.names[0]))
    text = generate_latest(_FleetMetrics(collected, fleet.client.failovers, own))
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _collect(service: EngineService) -> list[Metric]:
    return [m for m in service.metrics.registry.collect() if not m.name.startswith("process_")]


@dataclass
class _FleetMetrics(Collector):
    """Every replica's metrics, with its rank as the label `engine`."""

    collected: list[tuple[ReplicaInfo, list[Metric]]]
    failovers: int
    gateways: list[Metric]  # These replace the replicas', which serve no HTTP.

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        text = "The replica that an engine label stands for."
        replicas = GaugeMetricFamily("reprise:replica_info", text, labels=["engine", "replica"])
        for info, own in self.collected:
            rank = {"engine": str(info.rank)}
            replicas.add_metric([str(info.rank), info.name], 1)
            for metric in own:
                blank = Metric(metric.name, metric.documentation, metric.type)
                samples = (s._replace(labels=s.labels | rank) for s in metric.samples)
                families.setdefault(metric.name, blank).samples += samples
        yield from (families | {metric.name: metric for metric in self.gateways}).values()
        yield replicas
        text = "Times that a request has moved on from a replica that failed."
        yield CounterMetricFamily("reprise:failovers", text, self.failovers)


def _all_succeeded(answers: list[tuple[ReplicaInfo, Any]]) -> dict[str, bool]:
    return {"success": all(answer["success"] for _, answer in answers)}
