"""A scheduler with a model of the cache's memory in place of a model."""

from reprise.cache.chain import Chain
from reprise.cache.labels import Namespace
from reprise.cache.layout import Layout
from reprise.cache.pool import BlockPool
from reprise.cache.slots import Slot
from reprise.engine.scheduler import Scheduler
from reprise.engine.sequence import Sequence

PLAIN = Layout(1)


class Memory:
    """A buffer of exactly the budget's size. Every byte of a slot refers to the slot's contents."""

    def __init__(self, layout, blocks, block_size):
        self._addresses, self._size = layout.slots(blocks), block_size
        self._bytes = [None] * (blocks * layout.whole)
        if layout.resumes_anywhere:  # One group has it all, so it starts as zeros and stays valid.
            for number in range(blocks):
                self.copy(None, Slot(0, number))

    def __getitem__(self, slot):
        """Fails if another slot has overwritten any of it."""
        span = self._span(slot)
        owner, contents = first = self._bytes[span.start]
        assert owner == slot
        assert all(byte is first for byte in self._bytes[span])
        return contents

    def __setitem__(self, slot, contents):
        span = self._span(slot)
        assert span.stop <= len(self._bytes)
        self._bytes[span] = [(slot, contents)] * (span.stop - span.start)

    def copy(self, source, target):
        if source is None:
            self[target] = [None] * self._size
            return
        try:
            self[target] = list(self[source])
        except (AssertionError, TypeError):  # A state may move before it is first written.
            self[target] = ["garbage"]

    def _span(self, slot):
        addresses = self._addresses[slot[0]]
        assert slot[1] >= 0
        return slice(addresses[slot[1]], addresses[slot[1]] + addresses.step)


class Rig:
    """For keys and states it writes the prefix that they stand for, so any wrong read shows."""

    def __init__(
        self,
        blocks=64,
        block_size=4,
        max_sequences=8,
        step_tokens=32,
        policy="lru",
        layout=PLAIN,
        tiered=False,
    ):
        self.pool = BlockPool(blocks, policy, layout, block_size, tiered)
        self.scheduler = Scheduler(self.pool, max_sequences, step_tokens)
        self.memory = Memory(layout, blocks, block_size)
        self.layout, self.size = layout, block_size
        self.lengths = {}  # Of each unfinished sequence, when it is done.
        self.admitted = []
        self.computed = 0

    def add(self, prompt, answer=1, tenant="", salt=None, **options):
        chain = Chain(Namespace(tenant, salt).root, prompt, self.size)
        sequence = Sequence(chain, len(prompt) - 1, tenant=tenant, **options)
        self.lengths[sequence] = len(prompt) + answer
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.lengths[sequence]

    def step(self):
        plan = self.scheduler.plan()
        self.admitted += plan.admitted
        for copy in plan.copies:
            self.memory.copy(*copy)
        for span in plan.spans:
            self.computed += span.stop - span.start
            self._write(span.sequence, span.start, span.stop)
        for span in plan.spans:
            self._attend(span)
            self._recur(span)
        for span in plan.spans:
            self._answer(span)
        return plan

    def restore(self, share=1):
        """End every fetch, with this share of its blocks."""
        for sequence in [sequence for sequence in self.scheduler.running if sequence.fetching]:
            first = sequence.computed // self.size * self.size
            stop = first + int(share * (sequence.tier_tokens - first)) // self.size * self.size
            self._write(sequence, first, stop)
            for (slot,) in self.pool.fetch_slots(sequence, range(0)):
                if stop == sequence.tier_tokens:
                    self.memory[slot] = [_prefix(sequence, stop - 1)]
                else:
                    stop = 0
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
            depth, offset = divmod(position, self.size)
            for slot in self.pool.slots.of_block(sequence.table[depth]):
                self.memory[slot][offset] = _prefix(sequence, position)

    def _attend(self, span):
        tables = self.pool.slots.tables(span.sequence.table)
        for group, table in enumerate(tables):
            # Kernels read what they mask too, so every slot of a table must hold keys.
            blocks = [self.memory[Slot(group, number)] for number in table]
            assert all(len(block) == self.size and "garbage" not in block for block in blocks)
            slides = self.layout.window and group == len(tables) - 1
            first = max(0, span.start - self.layout.window + 1) if slides else 0
            for position in range(first, span.stop):
                depth, offset = divmod(position, self.size)
                assert blocks[depth][offset] == _prefix(span.sequence, position)

    def _recur(self, span):
        sequence = span.sequence
        for source, saves in self.pool.state_plans([sequence]):
            [((group, _),)] = self.pool.fetch_slots(sequence, range(0))
            if span.start:
                assert self.memory[Slot(group, source)] == [_prefix(sequence, span.start - 1)]
            assert (source is None) == (span.start == 0)
            stops = [span.start, *(stop for stop, _ in saves)]
            assert (stops, stops[-1]) == (sorted(stops), span.stop)
            for stop, number in saves:
                self.memory[Slot(group, number)] = [_prefix(sequence, stop - 1)]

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
    return (sequence.chain.root, *[*sequence.chain.tokens, *sequence.draft][: position + 1])
