"""The replay loop: the engine's own scheduler and pool, with no model behind them."""

from array import array
from collections.abc import Mapping

from reprise.cache.chain import Chain
from reprise.cache.pool import BlockPool
from reprise.cache.sequence import RetentionPriority
from reprise.engine.scheduler import Scheduler
from reprise.engine.sequence import Sequence


class Replayer:
    """Runs requests one at a time. One that does not fit the pool is cut short."""

    def __init__(self, pool: BlockPool, step_tokens: int = 2**31, tier: set[bytes] | None = None):
        """A `tier` never evicts. It has all blocks, and the checkpoints after those in this set."""
        self.pool = pool
        self.max_blocks = max(0, pool.layout.longest(pool.capacity))
        self._scheduler = Scheduler(pool, 1, step_tokens)
        self._tier = tier

    def run(
        self,
        chain: Chain,
        prompt: int | None = None,
        *,
        tenant: str = "",
        readable: int | None = None,
        seen: int = 0,
        kept: int | None = None,
        resume_points: Mapping[int, RetentionPriority] | None = None,
    ) -> int:
        """The tokens that hit. The chain is a `prompt` and its reply, or else a prompt's start.

        Its first `seen` tokens have been computed before, and only the first `kept` stay cached.
        A hit goes no further than `readable`.
        """
        scheduler, size = self._scheduler, chain.block_size
        end = min(len(chain.tokens), self.max_blocks * size)
        prompt = end + 1 if prompt is None else prompt
        chain.key(min(prompt, end) // size)  # Hashed once, however many pools it is run through.
        limit = min(prompt - 1, end, readable or end)
        sequence = Sequence(chain.copy(min(prompt, end)), limit, tenant=tenant)
        sequence.reads_cache, sequence.writes_cache = readable != 0, kept != 0
        sequence.resume_points = resume_points or {}
        in_tier = self._in_tier(chain, min(seen, prompt - 1) // size) * size
        sequence.tier_tokens = min(in_tier, end)

        scheduler.add(sequence)
        if (plan := scheduler.plan()).fetches:
            scheduler.restore(sequence, sequence.tier_tokens)
            plan = scheduler.plan()
        hit, spans = sequence.cached_tokens or 0, plan.spans
        while spans:
            (span,) = spans
            if kept and kept < span.stop:
                if kept > span.start:  # It got only part of the way through this step.
                    scheduler.restore(sequence, kept)
                sequence.writes_cache = kept >= span.start
                break
            if span.stop == len(sequence.chain.tokens):
                # After the reply's first token, the pool changes only at the end of a block.
                stop = span.stop + (1 if span.stop == prompt else size - span.stop % size)
                sequence.chain.tokens += chain.tokens[span.stop : min(stop, end)] or array("I", [0])
            scheduler.commit(span)
            if span.stop <= prompt:
                self._offload(sequence, span.start)
            spans = scheduler.plan().spans if span.stop < end else ()
        self._offload(sequence, hit)
        scheduler.remove(sequence)
        return max(hit, in_tier)

    def _in_tier(self, chain: Chain, blocks: int) -> int:
        """After how many of these blocks the tier can resume."""
        if self._tier is None:
            return 0
        while blocks and not self.pool.layout.can_rewind and chain.key(blocks) not in self._tier:
            blocks -= 1
        return blocks

    def _offload(self, sequence: Sequence, start: int) -> None:
        if self._tier is not None and sequence.writes_cache:
            chain, size = sequence.chain, sequence.chain.block_size
            saved = self.pool.checkpoints(chain, start // size, sequence.computed // size)
            self._tier.update(chain.key(blocks) for blocks, _ in saved)
