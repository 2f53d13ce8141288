"""Turning a plan's spans into a batch, and launching it."""

import time
from array import array
from collections.abc import Callable
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from reprise.backends.base import Batch, Outcome, Runner
from reprise.cache.pool import BlockPool
from reprise.engine.scheduler import Span

if TYPE_CHECKING:
    from reprise.engine.features import Features


class PendingStep(NamedTuple):
    """A step that has been launched, and whose results may not be ready."""

    spans: list[Span]
    start_time: float
    wait: Callable[[], Outcome]


def launch(
    runner: Runner,
    pool: BlockPool,
    spans: list[Span],
    features: "Features | None",
    adapters: list[int],
    after: PendingStep | None = None,
) -> PendingStep:
    """With `after`, each span is one token: the one that `after` has yet to draw."""
    tokens, tables = array("i"), array("i")
    if after:
        ends = accumulate(span.num_logits for span in after.spans)
        last = {span.sequence: end - 1 for span, end in zip(after.spans, ends, strict=True)}
        tokens.extend(~last[span.sequence] for span in spans)
    else:
        for span in spans:
            known = span.sequence.chain.tokens
            tokens.frombytes(known[span.start : span.stop].tobytes())
            if span.stop > len(known):
                tokens.extend(span.sequence.draft[: span.stop - len(known)])
    for span in spans:
        tables += span.sequence.table
    batch = Batch(
        tokens=tokens,
        starts=[span.start for span in spans],
        counts=[span.stop - span.start for span in spans],
        num_logits=[span.num_logits for span in spans],
        table_sizes=[len(span.sequence.table) for span in spans],
        tables=pool.slots.tables(tables),
        state_plans=pool.state_plans(span.sequence for span in spans),
        adapters=adapters,
    )
    batch = features.fed(batch, spans) if features else batch
    return PendingStep(spans, time.monotonic(), runner.launch(batch))
