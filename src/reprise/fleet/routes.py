"""The gateway's routes that call a single server's route on every replica and merge the answers."""

import asyncio
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import Depends
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from reprise.fleet import adapters
from reprise.fleet.dispatcher import REPLICA_HEADER, FleetDispatcher
from reprise.fleet.ledger import Ledger, RemoteLedger
from reprise.fleet.registry import Route
from reprise.fleet.wire import ReplicaInfo
from reprise.server import operations
from reprise.server.cache_api import explain, prefixes
from reprise.server.cache_api.prefixes import ChosenBody, PrefixBody
from reprise.server.http.json_io import Json, json_router
from reprise.server.http.threads import in_thread
from reprise.server.monitoring import dashboard
from reprise.server.protocols.adapters import LoadBody, UnloadBody
from reprise.server.protocols.body import Object
from reprise.server.protocols.detection import parse_body
from reprise.server.protocols.responses.body import ResponsesBody
from reprise.server.service import EngineService, Service, service_of

router = json_router()


@dataclass(frozen=True, kw_only=True)
class GatewayService(Service):
    client: FleetDispatcher
    ledger: Ledger | RemoteLedger
    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    async def ask(self, route: Route, **arguments: Any) -> list[tuple[ReplicaInfo, Any]]:
        return await self.client.registry.ask(route, self.tenant, **arguments)

    async def tally(self) -> list[Metric]:
        """Give the ledger this gateway's counters, and get those of all the gateways together."""
        text = "Times that a request has moved on from a replica that failed."
        failovers = CounterMetricFamily("reprise:failovers", text, self.client.failovers)
        counters = [*self.http_counts.metrics(self.names[0]), failovers]
        return await self.ledger.tally(self.name, counters)


GatewayDep = Annotated[GatewayService, Depends(service_of)]


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(
    fleet: GatewayDep, reset_running_requests: bool = False, reset_external: bool = False
) -> dict[str, bool]:
    return {"success": await fleet.ledger.pins.reset(fleet.tenant, reset_running_requests)}


@router.post("/v1/cache/warm")
async def warm(body: PrefixBody, fleet: GatewayDep) -> dict[str, Any]:
    adapter = await in_thread(fleet.adapter, body.model)
    return await fleet.ledger.pins.warm(fleet.tenant, body, adapter)


@router.post("/v1/cache/pin")
async def pin(body: PrefixBody, fleet: GatewayDep) -> dict[str, Any]:
    return await warm(body.with_ttl(), fleet)


@router.post("/v1/cache/unpin")
async def unpin(body: ChosenBody, fleet: GatewayDep) -> dict[str, bool]:
    return {"success": await fleet.ledger.pins.unpin(fleet.tenant, body)}


@router.post("/v1/cache/drop")
async def drop(body: ChosenBody, fleet: GatewayDep) -> dict[str, bool]:
    return {"success": await fleet.ledger.pins.drop(fleet.tenant, body)}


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
    # Stored responses are the ledger's, so the replicas get what the body refers to.
    if isinstance(body := await in_thread(parse_body, fields), ResponsesBody):
        fields = fields | (await in_thread(body.resolved, fleet)).own_history()
    info, best = max(
        await fleet.ask(explain.explain, fields=fields),
        key=lambda own: (own[1]["cached_tokens"], -own[1]["missed_tokens"].get("first_seen", 0)),
    )
    return Json(best, headers={REPLICA_HEADER: info.name})


@router.post("/v1/load_lora_adapter")
async def load_adapter(body: LoadBody, fleet: GatewayDep) -> Response:
    await in_thread(body.check, fleet)
    (_, adapter), *_ = await fleet.ask(adapters.load, name=body.lora_name, path=body.lora_path)
    return await in_thread(body.carry_out, fleet, adapter)


@router.post("/v1/unload_lora_adapter")
async def unload_adapter(body: UnloadBody, fleet: GatewayDep) -> Response:
    await in_thread(body.check, fleet)
    reply = await in_thread(body.carry_out, fleet)
    await fleet.client.registry.call_all(adapters.unload, fleet.tenant, {"name": body.lora_name})
    return reply


@router.post("/dashboard/data", include_in_schema=False)
async def dashboard_data(view: dashboard.View, fleet: GatewayDep) -> Json:
    figures = [own for _, own in await fleet.ask(dashboard.figures, view=view)]
    return Json(await in_thread(dashboard.combine, fleet.names[0], figures))


@router.get("/kv_event_sources")
async def kv_event_sources(fleet: GatewayDep) -> dict[str, Any]:
    answers = await fleet.ask(operations.kv_event_sources)
    return {rank: source for _, sources in answers for rank, source in sources.items()}


@router.get("/metrics")
async def metrics(fleet: GatewayDep) -> Response:
    collecting = fleet.client.registry.call_all(_collect, "", {})
    text = generate_latest(_FleetMetrics(*await asyncio.gather(collecting, fleet.tally())))
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _collect(service: EngineService) -> list[Metric]:
    return [m for m in service.metrics.registry.collect() if not m.name.startswith("process_")]


@dataclass
class _FleetMetrics(Collector):
    """Every replica's metrics, with its rank as the label `engine`."""

    collected: list[tuple[ReplicaInfo, list[Metric]]]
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
