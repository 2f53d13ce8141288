"""The periodic log line."""

import asyncio
import logging
from dataclasses import replace

from reprise.engine.engine import Engine

log = logging.getLogger(__name__)
PERIOD_SECONDS = 10


async def log_recent_work(engine: Engine, period: float = PERIOD_SECONDS) -> None:
    """Log each period in which the engine did something."""
    counts, scheduler = engine.counts, engine.scheduler
    while True:
        before = replace(counts)
        await asyncio.sleep(period)
        if counts == before:
            continue
        queried, hit = counts.queried - before.queried, counts.reused - before.reused
        log.info(
            "Prefix cache hit rate: %s recently, %s in all. Prompts %.0f tok/s, answers %.1f "
            "tok/s. Running %d, waiting %d, KV cache in use %.1f%%.",
            _rate(hit, queried),
            _rate(counts.reused, counts.queried),
            (counts.prompt_computed - before.prompt_computed) / period,
            (counts.generated - before.generated) / period,
            len(scheduler.running),
            scheduler.num_waiting,
            100 * scheduler.pool.usage,
        )


def _rate(hit: int, queried: int) -> str:
    return f"{hit / queried:.1%}" if queried else "no lookups"
