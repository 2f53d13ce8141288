"""A scheduler with a model of the KV cache in place of a model."""

from reprise.cache.chain import Chain, root_key
from reprise.cache.pool import BlockPool
from reprise.engine.scheduler import Scheduler
from reprise.engine.sequence import Sequence


class Rig:
    """A slot of the cache holds the prefix that it was computed from, so any wrong read shows."""

    def __init__(self, blocks=64, block_size=4, max_sequences=8, step_tokens=32, policy=None):
        self.pool = BlockPool(blocks, policy)
        self.scheduler = Scheduler(self.pool, max_sequences, step_tokens)
        self.size = block_size
        self.slots = [[None] * block_size for _ in range(blocks)]
        self.lengths = {}  # Of each unfinished sequence, when it is done.
        self.admitted = []
        self.computed = 0

    def add(self, prompt, answer=1, tenant="", salt=None, **options):
        chain = Chain(root_key(tenant, salt), prompt, self.size)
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
        spans = [(span.sequence, span.start, span.stop) for span in plan.spans]
        for source, target in plan.copies:
            self.slots[target] = list(self.slots[source])
        for sequence, start, stop in spans:
            self.computed += stop - start
            self._write(sequence, start, stop)
        for sequence, _, stop in spans:
            for position in range(stop):
                block, slot = divmod(position, self.size)
                assert self.slots[sequence.table[block]][slot] == _prefix(sequence, position)
        for span in plan.spans:
            self._answer(span)
        return plan

    def restore(self, share=1):
        """End every fetch, with this share of its blocks."""
        for sequence in [sequence for sequence in self.scheduler.running if sequence.fetching]:
            first = sequence.computed // self.size * self.size
            stop = first + int(share * (sequence.stored - first)) // self.size * self.size
            self._write(sequence, first, stop)
            self.scheduler.restore(sequence, max(stop, sequence.computed))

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


def _prefix(sequence, position):
    return (sequence.chain.key(0), *[*sequence.chain.tokens, *sequence.draft][: position + 1])
