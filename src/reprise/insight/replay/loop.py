"""A hybrid model's cache, driven by the engine's own scheduler with no model behind it."""

from array import array
from collections.abc import Mapping

from reprise.cache.chain import Chain
from reprise.cache.pool import BlockPool
from reprise.cache.sequence import RetentionPriority
from reprise.engine.scheduler import Scheduler
from reprise.engine.sequence import Sequence


class Rehearsal:
    """Sequences run alone. A tier, if there is one, never evicts."""

    def __init__(self, pool: BlockPool, step_tokens: int, stored: set[bytes] | None) -> None:
        """`stored` has the keys of the blocks after which a tier holds a state."""
        self.pool = pool
        self._scheduler = Scheduler(pool, 1, step_tokens)
        self._stored = stored

    def serve(
        self,
        chain: Chain,
        prompt: int,
        resume_points: Mapping[int, RetentionPriority],
        *,
        tenant: str,
        reads: bool,
        seen: int,
        kept: int,
    ) -> int:
        """The hit. The chain's first `seen` tokens were computed before, and `kept` stay cached."""
        scheduler, size = self._scheduler, chain.block_size
        end = min(len(chain.tokens), self.pool.layout.longest(self.pool.capacity) * size)
        if (prompt := min(prompt, end)) <= 0:
            return 0
        sequence = Sequence(
            chain.copy(prompt), prompt - 1, tenant=tenant, resume_points=resume_points
        )
        sequence.reads_cache, sequence.writes_cache = reads, kept > 0
        sequence.tier_tokens = self._in_tier(chain, min(seen, sequence.reusable) // size) * size
        scheduler.add(sequence)
        while True:
            plan = scheduler.plan()
            if plan.fetches:
                scheduler.restore(sequence, sequence.tier_tokens)
                continue
            (span,) = plan.spans
            if 0 < kept <= span.start:
                break
            if span.stop == len(sequence.chain.tokens):
                sequence.chain.tokens += _following(chain, span.stop, prompt, end)
            scheduler.commit(span)
            if span.stop <= prompt:
                self._store_states(sequence, span.start)
            if span.stop == end:
                break
        self._store_states(sequence, sequence.cached_tokens or 0)
        scheduler.remove(sequence)
        return sequence.cached_tokens or 0

    def _in_tier(self, chain: Chain, blocks: int) -> int:
        if self._stored is None:
            return 0
        while blocks and not self.pool.layout.can_rewind and chain.key(blocks) not in self._stored:
            blocks -= 1
        return blocks

    def _store_states(self, sequence: Sequence, start: int) -> None:
        """Those from about there on that end a block."""
        if self._stored is None or not sequence.writes_cache:
            return
        chain, size = sequence.chain, sequence.chain.block_size
        states = self.pool.checkpoints(chain, start // size, sequence.computed // size)
        self._stored.update(chain.key(blocks) for blocks, _ in states)


def _following(chain: Chain, start: int, prompt: int, end: int) -> "array[int]":
    """What is drawn next. After a reply's first token, the pool changes only at a block's end."""
    stop = start + 1 if start == prompt else start - start % chain.block_size + chain.block_size
    return chain.tokens[start : min(stop, end)] or array("I", [0])
