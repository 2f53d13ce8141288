"""Random traffic through the pool and the scheduler, against brute force."""

from collections import Counter
from itertools import count

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from reprise.cache.density import HitDensity
from reprise.cache.labels import ids_of, key_of, length_of, parent_of
from reprise.cache.layout import Layout
from reprise.cache.pool import ROOT
from reprise.cache.sequence import RetentionPriority
from tests.engine.rig import Rig

# With two token values, prompts share much by chance.
bits = st.lists(st.integers(0, 1), max_size=8)
LONGEST = 20


class Traffic(RuleBasedStateMachine):
    @initialize(
        size=st.integers(1, 5),
        spare=st.sampled_from([0, 2, 8, 1000]),
        sequences=st.integers(1, 5),
        budget=st.integers(1, 24),
        history=st.sampled_from([None, 0, 20]),
    )
    def start(self, size, spare, sequences, budget, history):
        policy = "lru" if history is None else HitDensity(history)
        self.rig = Rig(-(-LONGEST // size) + spare, size, sequences, budget, policy)
        self.budget, self.roomy = budget, spare == 1000
        self.seen, self.pins = [], []
        self.finished = set()  # Prefixes that a pool with room to spare must still hold.

        def match(chain, limit, match=self.rig.pool.match):
            hit = match(chain, limit)
            wanted = (chain.root, *chain.tokens[:limit])
            assert hit.tokens == longest_match(wanted, self.cached())
            if self.roomy:
                assert hit.tokens >= longest_match(wanted, self.finished)
            return hit

        self.rig.pool.match = match

    def prefixes(self):
        """What each cached block stands for, by its label."""
        pool = self.rig.pool

        def prefix(block):
            label, parent = pool.index[block], pool._parents[block]
            return (*(prefix(parent) if parent != ROOT else [parent_of(label)]), *ids_of(label))

        return {block: prefix(block) for block, _ in pool.index.items()}

    def cached(self):
        return set(self.prefixes().values())

    @rule(
        data=st.data(),
        more=bits,
        answer=st.integers(1, 6),
        tenant=st.sampled_from("aab"),
        priority=st.sampled_from([0, 0, 1]),
        stored=st.sampled_from([0, 0, 1, 9]),
        resume_points=st.dictionaries(
            st.integers(0, LONGEST),
            st.sampled_from([RetentionPriority.MEDIUM, RetentionPriority.HIGH]),
            max_size=3,
        ),
    )
    def submit(self, data, more, answer, tenant, priority, stored, resume_points):
        earlier = data.draw(st.sampled_from([[], *(chain.tokens for chain in self.seen)]))
        start = list(earlier[: data.draw(st.integers(0, LONGEST))])
        prompt = (start + more)[: LONGEST - answer] or [0]
        stored = min(stored, (len(prompt) - 1) // self.rig.size) * self.rig.size
        self.seen.append(
            self.rig.add(
                prompt,
                answer,
                tenant,
                priority=priority,
                tier_tokens=stored,
                resume_points=resume_points,
            ).chain
        )

    @rule(share=st.sampled_from([0, 0.5, 1]))
    def end_fetches(self, share):
        self.rig.restore(share)

    @precondition(lambda self: self.seen)
    @rule(
        data=st.data(), blocks=st.integers(1, 4), action=st.sampled_from(["pin", "unpin", "drop"])
    )
    def keep_or_drop(self, data, blocks, action):
        chain = data.draw(st.sampled_from(self.seen))
        blocks = min(blocks, len(chain.tokens) // self.rig.size)
        if action == "drop":
            self.rig.scheduler.drop(chain.keys(blocks)[-1:])
            self.finished.clear()
        elif action == "pin":
            self.pins.append(chain.labels(blocks))
            self.rig.pool.pin(self.pins[-1], +1)
        elif self.pins:
            self.rig.pool.pin(self.pins.pop(0), -1)

    @precondition(lambda self: self.rig.lengths)
    @rule(steps=st.integers(1, 4), draft=bits)
    def step(self, steps, draft):
        for _ in range(steps):
            before = set(self.rig.lengths)
            for sequence in self.rig.scheduler.running:
                decoding = sequence.computed + 1 == len(sequence.chain.tokens)
                sequence.draft = draft if decoding else []
            spans = self.rig.step().spans
            assert sum(span.stop - span.start for span in spans) <= self.budget
            for sequence in before - set(self.rig.lengths):
                if sequence.writes_cache:
                    computed = sequence.chain.tokens[: sequence.computed]
                    self.finished.add((sequence.chain.root, *computed))

    @precondition(lambda self: self.rig.lengths)
    @rule(data=st.data())
    def disconnect(self, data):
        self.rig.remove(data.draw(st.sampled_from(list(self.rig.lengths))))

    @rule(tenant=st.sampled_from([None, "a"]), force=st.booleans())
    def reset(self, tenant, force):
        if self.rig.scheduler.reset(tenant, force=force):
            self.finished.clear()
            assert tenant or not self.rig.pool.cached

    @invariant()
    def every_block_is_in_one_state(self):
        pool = self.rig.pool
        refs = {block: count for block, count in enumerate(pool._refs) if count}
        assert refs == Counter(b for s in self.rig.scheduler.running for b in s.table)
        assert pool.in_use == len(refs)
        idle = {block for block, _ in pool.index.items()} - set(refs)
        parents = {pool._parents[block] for block, _ in pool.index.items()}
        assert sorted([*pool._leaves, *pool._pinned_leaves]) == sorted(idle - parents)
        touched = sorted([*refs, *idle, *pool._free])
        assert touched == list(range(len(touched)))
        assert len(touched) <= pool.capacity * pool.layout.whole // pool.layout.least

    @invariant()
    def every_cached_block_has_its_parent_and_holds_what_its_label_says(self):
        pool = self.rig.pool
        for block, prefix in self.prefixes().items():
            label, parent = pool.index[block], pool._parents[block]
            assert parent == ROOT or key_of(pool.index[parent]) == parent_of(label)
            for slot in pool.slots.of_block(block):
                assert self.rig.memory[slot][length_of(label) - 1] == prefix

    def teardown(self):
        if hasattr(self, "rig"):
            self.rig.finish()
            assert self.rig.pool.available_bytes == self.rig.layout.budget(self.rig.pool.capacity)


class HybridTraffic(Traffic):
    @initialize(
        layout=st.sampled_from(
            [
                Layout(1, 3, 6),
                Layout(0, 16, 3),
                Layout(4, 4, 1),
                Layout(2, state=1),
                Layout(1, state=3),
                Layout(1, 3, 6, state=5),
                Layout(3, 2, 2, state=1),
                Layout(0, 16, 3, state=7),
            ]
        ),
        size=st.integers(1, 5),
        spare=st.sampled_from([0, 2, 8, 1000]),
        sequences=st.integers(1, 5),
        budget=st.integers(1, 24),
        policy=st.sampled_from(["lru", "hit-density"]),
        tiered=st.booleans(),
    )
    def start(self, layout, size, spare, sequences, budget, policy, tiered):
        least = next(n for n in count(1) if layout.longest(n) * size >= LONGEST)
        self.rig = Rig(least + spare, size, sequences, budget, policy, layout, tiered)
        self.budget, self.seen, self.pins, self.finished = budget, [], [], set()

        def match(chain, limit, match=self.rig.pool.match):
            hit, wanted = match(chain, limit), (chain.root, *chain.tokens[:limit])
            assert hit.tokens <= hit.cached_length == longest_match(wanted, self.cached())
            if spare == 1000 and not layout.state:
                assert hit.tokens == hit.cached_length
            elif spare == 1000 and not tiered:
                ends = [len(end) - 1 for end in self.finished if wanted[: len(end)] == end]
                assert hit.tokens >= max(ends, default=0)
            return hit

        self.rig.pool.match = match

    @invariant()
    def memory_stays_within_the_budget(self):
        regions, layout = self.rig.pool.slots._regions, self.rig.layout
        placed = sum(len(region.slots) * region.addresses.step for region in regions)
        assert placed <= layout.budget(self.rig.pool.capacity) - self.rig.pool.free_bytes
        assert self.rig.pool.free_bytes >= 0


def longest_match(wanted, prefixes):
    """In tokens. Prefixes start with their root's key."""
    starts = {prefix[:stop] for prefix in prefixes for stop in range(len(prefix) + 1)}
    return sum(wanted[: stop + 1] in starts for stop in range(1, len(wanted)))


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=300, stateful_step_count=40)
TestHybridTraffic = HybridTraffic.TestCase
TestHybridTraffic.settings = TestTraffic.settings
