"""Turning a plan's spans into a batch, and launching it."""

import time
from array import array
from collections.abc import Callable
from itertools import accumulate
from operator import sub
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
    tokens = array("i")
    if after:
        ends = accumulate(span.num_logits for span in after.spans)
        last = {span.sequence: end - 1 for span, end in zip(after.spans, ends, strict=True)}
        tokens.extend(~last[span.sequence] for span in spans)
    else:
        for sequence, start, stop, _ in spans:
            known = sequence.chain.tokens
            if start + 1 == stop:
                tokens.append(known[start])
                continue
            tokens.frombytes(known[start:stop].tobytes())
            tokens.extend(sequence.draft[: max(0, stop - len(known))])
    sequences, starts, stops, num_logits = zip(*spans, strict=True)
    own_tables = [sequence.table for sequence in sequences]
    tables = array("i", b"".join(own_tables))
    batch = Batch(
        tokens=tokens,
        starts=starts,
        counts=list(map(sub, stops, starts)),
        num_logits=num_logits,
        table_sizes=list(map(len, own_tables)),
        tables=pool.slots.tables(tables),
        state_plans=pool.state_plans(sequences),
        adapters=adapters,
    )
    batch = features.fed(batch, spans) if features else batch
    return PendingStep(spans, time.monotonic(), runner.launch(batch))
