"""/v1/cache/explain: what a request would hit, and why no more."""

from collections import Counter
from typing import Any

from fastapi import APIRouter
from starlette.concurrency import run_in_threadpool

from reprise.engine.engine import Engine
from reprise.engine.request import Request
from reprise.errors import InvalidValue
from reprise.insight.live.diagnosis import Diagnosis, MissContext, blocks_in_tiers, miss_context
from reprise.sampling_params import SamplingParams
from reprise.server.http.errors import Json
from reprise.server.http.limits import BoundedRoute
from reprise.server.protocols.body import Object
from reprise.server.protocols.completions import CompletionBody
from reprise.server.protocols.detection import AnyBody, reads_cache, recognise
from reprise.server.service import EngineService, EngineServiceDep
from reprise.text.formats.reply import ReplyFormat

router = APIRouter(route_class=BoundedRoute)


@router.post("/v1/cache/explain", response_class=Json, response_model=None)
async def explain(fields: Object, service: EngineServiceDep) -> dict[str, Any]:
    body = await run_in_threadpool(recognise, fields)
    request = await run_in_threadpool(_request, body, service)
    reads = reads_cache(body) and service.engine.config.enable_prefix_caching

    def look(engine: Engine) -> tuple[Counter[str], Diagnosis]:
        chain = request.chain
        hit = engine.scheduler.pool.match(chain, len(chain.tokens) - 1 if reads else 0)
        tiers = _sources(request, hit.tokens) if reads else Counter()
        return tiers, service.miss_tracker.explain(request, tiers.total(), hit.reach, reads)

    tiers, diagnosis = await service.client.call(look)
    tokenizer = service.miss_tracker.tokenizer
    stop = await run_in_threadpool(miss_context, request, tiers.total(), diagnosis, tokenizer)
    counts = {"prompt_tokens": len(request.chain.tokens), "cached_tokens": tiers.total()}
    why = {"tiers": +tiers, "reason": diagnosis.reason, "missed_tokens": diagnosis.missed}
    return counts | why | context_fields(stop)


def context_fields(stop: MissContext) -> dict[str, Any]:
    where, offset = stop.place or (None, None)
    sides = {"before": stop.before, "request": stop.request, "earlier": stop.earlier}
    return {"where": where, "offset": offset, "text": None if stop.before is None else sides}


def _request(body: AnyBody, service: EngineService) -> Request:
    body.check(service)
    # With a seed of its own, it leaves the seeds of the requests that run as they would be.
    params, options = SamplingParams(max_tokens=1, seed=0), body.request_options(service)
    if not isinstance(body, CompletionBody):
        prompt, _ = service.processor.render(body.conversation())
        return service.processor.request(
            prompt, params, options, ReplyFormat(), add_special_tokens=False
        )
    if len(body.prompts) > 1:
        raise InvalidValue("prompt holds several prompts. Ask about one at a time.", "prompt")
    special = body.add_special_tokens
    return service.processor.request(body.prompts[0], params, options, add_special_tokens=special)


def _sources(request: Request, pooled: int) -> Counter[str]:
    """The tokens that each tier would give, the pool first."""
    sources, size = Counter(memory=pooled), request.chain.block_size
    for blocks, tier in blocks_in_tiers(request, pooled):
        if blocks <= request.found.blocks:
            sources[tier] += blocks * size - sources.total()
    return sources
