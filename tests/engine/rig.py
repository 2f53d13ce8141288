"""A scheduler with a model of the KV cache in place of a model."""

from collections import defaultdict

from reprise.cache.chain import Chain
from reprise.cache.factory import new_pool
from reprise.cache.labels import Namespace
from reprise.cache.pool import BlockPool
from reprise.engine.scheduler import Scheduler
from reprise.engine.sequence import Sequence


class Rig:
    """A slot of the cache holds the prefix that it was computed from, so any wrong read shows."""

    def __init__(self, blocks=64, block_size=4, max_sequences=8, step_tokens=32, policy=None):
        self._start(BlockPool(blocks, policy), block_size, max_sequences, step_tokens)

    def _start(self, pool, block_size, max_sequences, step_tokens):
        self.pool = pool
        self.scheduler = Scheduler(pool, max_sequences, step_tokens)
        self.size = block_size
        self.slots = defaultdict(lambda: [None] * block_size)
        self.lengths = {}  # Of each unfinished sequence, when it is done.
        self.admitted = []
        self.computed = 0

    def add(self, prompt, answer=1, tenant="", salt=None, **options):
        chain = Chain(Namespace(tenant, salt).root, prompt, self.size)
        sequence = Sequence(chain, len(prompt) - 1, tenant, **options)
        self.lengths[sequence] = len(prompt) + answer
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.lengths[sequence]

    def step(self, plan=None):
        plan = plan or self.scheduler.plan()
        self.admitted += plan.admitted
        self._prepare(plan)
        for span in plan.spans:
            self.computed += span.stop - span.start
            self._write(span.sequence, span.start, span.stop)
        for span in plan.spans:
            self._read(span)
        for span in plan.spans:
            self._answer(span)
        return plan

    def restore(self, share=1):
        """End every fetch, with this share of its blocks."""
        for sequence in [sequence for sequence in self.scheduler.running if sequence.fetching]:
            first = sequence.computed // self.size * self.size
            stop = first + int(share * (sequence.tier_tokens - first)) // self.size * self.size
            self.scheduler.restore(sequence, self._fetch(sequence, first, stop))

    def finish(self):
        while self.lengths:
            self.restore()
            plan = self.step()
            assert plan.spans or plan.fetches, "There is work, but no progress."

    def serve(self, prompt, **options):
        """The cached tokens of a request that runs to its end."""
        sequence = self.add(prompt, **options)
        self.finish()
        return sequence.cached_tokens

    def _prepare(self, plan):
        for source, target in plan.copies:
            self._copy(source, target)

    def _copy(self, source, target):
        self.slots[target] = list(self.slots[source])

    def _fetch(self, sequence, start, stop):
        self._write(sequence, start, stop)
        return max(stop, sequence.computed)

    def _read(self, span):
        self._check(self.slots, span.sequence, range(span.stop))

    def _check(self, slots, sequence, positions):
        for position in positions:
            block, slot = divmod(position, self.size)
            assert slots[sequence.table[block]][slot] == _prefix(sequence, position)

    def _write(self, sequence, start, stop):
        for position in range(start, stop):
            block, slot = divmod(position, self.size)
            self.slots[sequence.table[block]][slot] = _prefix(sequence, position)

    def _answer(self, span):
        sequence, tokens = span.sequence, span.sequence.chain.tokens
        if span.stop >= len(tokens):
            for guess in [*sequence.draft[: span.stop - len(tokens)], None]:
                tokens.append(sum(tokens) % 2)
                if tokens[-1] != guess or len(tokens) == self.lengths[sequence]:
                    break
            sequence.draft = []
        self.scheduler.commit(span)
        if len(tokens) == self.lengths[sequence]:
            self.remove(sequence)


class HybridRig(Rig):
    """Windows and states hold prefixes too, and whatever the pool gives back is wiped."""

    def __init__(
        self, layout, blocks, size=4, max_sequences=8, step_tokens=32, policy="lru", tiered=False
    ):
        pool = new_pool(policy, blocks, layout, size, tiered)
        self._start(pool, size, max_sequences, step_tokens)
        self.layout = layout
        self.windows, self.states = defaultdict(lambda: [None] * size), {}

    @property
    def resident_bytes(self):
        layout, extras = self.layout, len(self.windows) * self.layout.window_block
        return len(self.slots) * layout.block + extras + len(self.states) * layout.state

    def _prepare(self, plan):
        super()._prepare(plan)
        blocks, extras = plan.vacancies
        for block in blocks:
            self.slots.pop(block, None)
        for extra in extras:
            (self.states if self.layout.state else self.windows).pop(extra, None)

    def _copy(self, source, target):
        super()._copy(source, target)
        if self.layout.window:
            self.windows[target] = list(self.windows[source])

    def _fetch(self, sequence, start, stop):
        reached = super()._fetch(sequence, start, stop)
        if self.layout.state:
            if stop < sequence.tier_tokens:
                return sequence.computed
            self.states[sequence.lease.slot] = _prefix(sequence, stop - 1)
        return reached

    def _write(self, sequence, start, stop):
        super()._write(sequence, start, stop)
        for position in range(start, stop) if self.layout.window else ():
            block, slot = divmod(position, self.size)
            self.windows[sequence.table[block]][slot] = _prefix(sequence, position)

    def _read(self, span):
        super()._read(span)
        sequence, window = span.sequence, self.layout.window
        if window:
            self._check(self.windows, sequence, range(max(0, span.start - window + 1), span.stop))
            return
        source, legs = span.route
        before = _prefix(sequence, span.start - 1) if span.start else None
        assert (source is None or self.states[source]) == (before or True)
        assert [stop for stop, _ in legs] == sorted(stop for stop, _ in legs)
        for stop, slot in legs:
            assert span.start <= stop <= span.stop
            self.states[slot] = _prefix(sequence, stop - 1)


def _prefix(sequence, position):
    return (sequence.chain.root, *[*sequence.chain.tokens, *sequence.draft][: position + 1])
