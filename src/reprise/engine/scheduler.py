"""Deciding what each step computes. Integers only: no tensors, I/O, threads or clock."""

import itertools
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from reprise.cache.pool import BlockPool
from reprise.cache.sequence import Hit
from reprise.cache.slots import Copy
from reprise.cache.tree import PrefixTree
from reprise.engine.adapter_turns import AdapterTurns
from reprise.engine.queue import LOOKAHEAD, MAX_OVERTAKES, WaitingQueue, candidates, new_queue, take
from reprise.engine.sequence import Sequence

# A row of logits is as wide as the vocabulary, so a prompt that wants all goes in small chunks.
MAX_LOGIT_ROWS = 64


class Span(NamedTuple):
    """Positions to compute, the last `num_logits` of them with logits. It may end in a draft."""

    sequence: Sequence
    start: int
    stop: int
    num_logits: int


class Plan(NamedTuple):
    spans: tuple[Span, ...] = ()
    copies: tuple[Copy, ...] = ()  # To make first, and in this order.
    admitted: tuple[Sequence, ...] = ()  # For the first time.
    fetches: tuple[Sequence, ...] = ()  # To fill from the tiers, after the copies. See `restore`.
    preempted: tuple[Sequence, ...] = ()  # Their fetches must stop before the copies.


@dataclass(slots=True)
class _Planning:
    """The step that is being planned."""

    budget: int
    grants: dict[Sequence, int] = field(default_factory=dict)
    admitted: list[Sequence] = field(default_factory=list)
    fetches: list[Sequence] = field(default_factory=list)

    def grant(self, sequence: Sequence, reserve: int) -> None:
        """Schedule the sequence's pending tokens, but leave `reserve` tokens of the budget.

        A range that cannot be cut is taken whole, so a step may exceed its budget by that much.
        """
        granted, chain = self.grants.get(sequence, 0), sequence.chain
        if self.budget <= reserve or sequence.fetching:
            return
        start = sequence.computed + granted
        most = min(sequence.logits_from + MAX_LOGIT_ROWS, start + self.budget - reserve)
        stop = min(len(chain.tokens), chain.cut_after(most))
        if sequence.fed_until:
            stop = min(stop, sequence.fed_until(start))
        if (tokens := stop - start) > 0:
            self.grants[sequence] = granted + tokens
            self.budget -= tokens


class Scheduler:
    """Each step is a `plan`, then a `commit` of each of its spans once they are computed.

    A sequence must fit the pool on its own. Then the one of the lowest rank always makes progress.
    """

    def __init__(
        self, pool: BlockPool, max_sequences: int, step_tokens: int, max_adapters: int = 1
    ) -> None:
        self.pool = pool
        self.preemptions = 0
        self.running: dict[Sequence, None] = {}
        self.paused: set[Sequence] = set()
        self._waiting: dict[str, WaitingQueue] = {}
        self._max_sequences = min(max_sequences, step_tokens)
        self._step_tokens = step_tokens
        self._has_only_blocks = pool.layout.resumes_anywhere
        self._turns = AdapterTurns(max_adapters)
        self._arrivals = itertools.count()
        self._running_by_tenant: Counter[str] = Counter()
        self._prefilling: list[Sequence] = []
        self._preempted: list[Sequence] = []  # Since the last plan.
        self._need_block: list[Sequence] = []  # For their newest token.
        self._refused: str | None = None  # The tenant for whom the last plan had no room.
        self._blocked = False  # Whether the waiting sequences would be refused again.

    @property
    def num_waiting(self) -> int:
        # Metrics ask from another thread, so the dict is copied in one step.
        return sum(map(len, list(self._waiting.values()))) + self._turns.num_parked

    def add(self, sequence: Sequence, *, sibling: Sequence | None = None) -> None:
        """Queue a sequence, at the back or, for a branch, in its sibling's place."""
        self.paused.discard(sequence)
        self._blocked = False
        sequence.arrival = sibling.arrival if sibling else next(self._arrivals)
        self._queue(sequence)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence, finished or not. What it has computed stays cached."""
        if sequence in self.running:
            self._release(sequence)
        elif sequence in self.paused:
            self.paused.remove(sequence)
        else:
            if not self._turns.is_parked(sequence):
                self._waiting[sequence.tenant].remove(sequence)
            self._queue(*self._turns.leave(sequence))
        self._blocked = False

    def plan(self) -> Plan:
        self._park()
        self._even_out_tenants()
        self._append_blocks()
        # A sequence with one pending token always runs, so no prefill holds up a stream.
        spans, spare = [], self._step_tokens - len(self.running)
        self._prefilling = []
        for sequence in self.running:
            start, stop = sequence.computed, len(sequence.chain.tokens)
            if start + 1 == stop or (sequence.is_rewound and stop - start <= spare):
                spans.append(Span(sequence, start, stop, 1))
                spare -= stop - start - 1
            else:
                self._prefilling.append(sequence)
        planning = _Planning(spare + len(self._prefilling))
        self._share_budget(planning)
        self._keep_forks(planning.admitted)
        self._add_drafts(spans, planning.budget)
        for sequence, tokens in planning.grants.items():
            start, stop = sequence.computed, sequence.computed + tokens
            spans.append(Span(sequence, start, stop, max(0, stop - sequence.logits_from)))
        self.pool.plan(spans)
        self._blocked = self._refused is not None and not self._is_uneven(self._lightest_waiting())
        preempted, self._preempted = tuple(self._preempted), []
        admitted, fetches = tuple(planning.admitted), tuple(planning.fetches)
        return Plan(tuple(spans), self.pool.take_copies(), admitted, fetches, preempted)

    def plan_ahead(self, spans: list[Span], ending: Container[Sequence]) -> Plan:
        """The step after these spans, which are not yet committed, or no spans if it is uncertain.

        It is certain when each sequence is about to get one token, and so to have one pending. If a
        sequence has stopped by then, its span is not committed, so it must be able to rewind.
        """
        spans = [span for span in spans if span.sequence in self.running]
        if len(spans) < len(self.running) or (any(self._waiting.values()) and not self._blocked):
            return Plan()
        if any(span.stop != len(span.sequence.chain.tokens) for span in spans):
            return Plan()
        going = [span.sequence for span in spans if span.sequence not in ending]
        short = [s for s in going if len(s.chain.tokens) == len(s.table) * s.chain.block_size]
        if len(short) > self.pool.available or not self.pool.layout.can_rewind:
            return Plan()
        for sequence in short:
            self.pool.append_blocks(sequence)
        ahead = (Span(s, len(s.chain.tokens), len(s.chain.tokens) + 1, 1) for s in going)
        return Plan(tuple(ahead), self.pool.take_copies())

    def restore(self, sequence: Sequence, stop: int) -> None:
        """End a fetch that has reached `stop`. That completes the sequence's admission."""
        start, sequence.computed = sequence.computed, stop
        sequence.cached_tokens, sequence.fetching = stop, False
        if stop > start:
            if sequence.writes_cache:
                self.pool.publish(sequence, start, stop)
            self.pool.advance(sequence, restored=True)

    def commit(self, span: Span) -> None:
        """Record a computed span, after the tokens drawn from it have joined its chain.

        Drafts that were rejected lie past the chain's end, so they never reach the cache.
        """
        sequence, start, chain = span.sequence, span.start, span.sequence.chain
        last = len(chain.tokens) - 1
        if start + 1 == span.stop == last and last % chain.block_size and self._has_only_blocks:
            sequence.computed = sequence.logits_from = last  # The usual case: nothing else changes.
            return
        computed = span.stop if span.stop <= last else self.pool.rewind(sequence, last)
        sequence.computed, sequence.is_rewound = computed, computed < last < span.stop
        if span.num_logits:
            sequence.logits_from = min(span.stop, last)
        if computed == len(sequence.table) * chain.block_size:
            self._need_block.append(sequence)
        # A prompt's last tokens are published at once. An answer's wait until a block is full.
        at_once = span.num_logits and computed - start != 1
        visible = computed if at_once else computed - computed % chain.block_size
        if visible > start and sequence.writes_cache:
            self.pool.publish(sequence, start, visible)
        self.pool.advance(sequence)

    def reset(self, tenant: str | None = None, *, force: bool = False) -> bool:
        """Empty one tenant's cache, or all. Unless forced, not while its sequences hold blocks."""
        if not force and any(tenant in (None, sequence.tenant) for sequence in self.running):
            return False
        # Work that began before the reset must not put its prefix back.
        for sequence in self._all_sequences():
            sequence.writes_cache &= tenant not in (None, sequence.tenant)
        self.pool.forget(self.pool.labels(tenant))
        return True

    def drop(self, keys: Container[bytes]) -> None:
        """Forget these blocks, and all that continue them."""
        for sequence in self._all_sequences():
            chain = sequence.chain
            whole = chain.keys(len(chain.tokens) // chain.block_size)
            sequence.writes_cache &= not any(key in keys for key in whole)
        tree = PrefixTree(self.pool.labels())
        self.pool.forget(tree.subtrees([key for key in tree.labels if key in keys]).values())

    def pause(self, sequence: Sequence) -> None:
        """Set a sequence aside, as if preempted, until it is added again."""
        self.remove(sequence)
        self.paused.add(sequence)

    def _all_sequences(self) -> Iterator[Sequence]:
        waiting = *self._waiting.values(), self._turns.parked()
        return itertools.chain(self.running, self.paused, *waiting)

    def _queue(self, *sequences: Sequence) -> None:
        for sequence in sequences:
            self._waiting.setdefault(sequence.tenant, new_queue()).add(sequence)

    def _park(self) -> None:
        """Clear the front of each queue of the sequences that must wait for their adapter."""
        for queue in self._waiting.values() if self._turns.are_taken else ():
            place = 0
            while place < min(len(queue), LOOKAHEAD):
                if self._turns.admits(queue[place]):
                    place += 1
                else:
                    self._turns.park(queue.pop(place))

    def _append_blocks(self) -> None:
        """Find a block for each sequence whose newest token needs one, preempting if need be."""
        short, self._need_block = self._need_block, []
        for sequence in short:
            while sequence in self.running and not self.pool.available:
                self._preempt(self._victim())
            if sequence in self.running:
                self.pool.append_blocks(sequence)

    def _even_out_tenants(self) -> None:
        """Make room for a tenant that was refused, or would be, while another runs much more."""
        refused, self._refused = self._refused, None
        if len(self.running) >= self._max_sequences:
            refused = next(filter(self._is_left_out, self._waiting), refused)
        if refused is not None and self._waiting.get(refused) and self._is_uneven(refused):
            self._preempt(self._victim())

    def _is_left_out(self, tenant: str) -> bool:
        """Whether it runs nothing, and has a sequence that needs only room to start."""
        if self._running_by_tenant[tenant] or not self._waiting[tenant]:
            return False
        head = self._waiting[tenant][0]
        hit = self.pool.match(head.chain, head.reusable)
        return self._turns.admits(head) and not head.awaits_lookup(hit.tokens)

    def _lightest_waiting(self) -> str:
        """Of the tenants that have sequences waiting, the one that runs fewest."""
        waiting = (tenant for tenant, queue in self._waiting.items() if queue)
        return min(waiting, key=self._running_by_tenant.__getitem__)

    def _is_uneven(self, tenant: str) -> bool:
        running = self._running_by_tenant
        return max(running.values(), default=0) > running[tenant] + 1

    def _victim(self) -> Sequence:
        return max(self.running, key=lambda s: (self._running_by_tenant[s.tenant], s.rank))

    def _share_budget(self, planning: _Planning) -> None:
        """Give every tenant an equal share, then offer each what the others left."""
        self._waiting = {tenant: queue for tenant, queue in self._waiting.items() if queue}
        heads = {tenant: queue[0].arrival for tenant, queue in self._waiting.items()}
        heads |= {s.tenant: s.arrival for s in self._prefilling if s.tenant not in heads}
        tenants = sorted(heads, key=lambda tenant: (self._running_by_tenant[tenant], heads[tenant]))
        for served, tenant in enumerate(tenants):
            later = len(tenants) - served - 1
            self._serve(tenant, planning, reserve=planning.budget * later // (later + 1))
        for tenant in tenants[:-1]:
            self._serve(tenant, planning, reserve=0)

    def _serve(self, tenant: str, planning: _Planning, reserve: int) -> None:
        """Spend the budget, down to `reserve`, on one tenant's prompts."""
        begun = [sequence for sequence in self._prefilling if sequence.tenant == tenant]
        if begun:
            # Up to half goes first to prompts that fit in it whole, so that a hit need not wait
            # for somebody's long prefill.
            self._admit(tenant, planning, (planning.budget + reserve + 1) // 2, short_only=True)
        for sequence in begun:
            planning.grant(sequence, reserve)
        self._admit(tenant, planning, reserve, short_only=False)

    def _admit(self, tenant: str, planning: _Planning, reserve: int, short_only: bool) -> None:
        queue = self._waiting.get(tenant)
        if not queue or not self._may_admit(tenant, planning, reserve):
            return
        for sequence in candidates(queue, lambda s: self.pool.cached_blocks(s.chain, s.reusable)):
            if not self._turns.admits(sequence):
                continue
            hit = self.pool.match(sequence.chain, sequence.reusable)
            if self._awaits_prefill(sequence, hit) or sequence.awaits_lookup(hit.tokens):
                continue
            if short_only and len(sequence.chain.tokens) - hit.tokens > planning.budget - reserve:
                continue
            # The whole prompt gets its blocks now, so a prefill never stalls half done.
            if not self.pool.allocate(sequence, hit):
                self._refused = tenant
                return
            take(queue, sequence)
            self._start(sequence, hit, planning)
            planning.grant(sequence, reserve)
            if not queue or not self._may_admit(tenant, planning, reserve):
                return

    def _may_admit(self, tenant: str, planning: _Planning, reserve: int) -> bool:
        # Once one tenant is refused, those with more running may not take the room it waits for.
        if self._refused is None and len(self.running) >= self._max_sequences:
            self._refused = tenant
        return self._refused is None and planning.budget > reserve

    def _awaits_prefill(self, sequence: Sequence, hit: Hit) -> bool:
        """Whether a running prompt is computing what would make the hit longer.

        If so, that prompt is told to stay resumable where this one forks from it.
        """
        chain, blocks = sequence.chain, hit.tokens // sequence.chain.block_size + 1
        longest = len(chain.tokens) - 1 if sequence.scores_prompt else sequence.reusable
        if (stop := blocks * chain.block_size) > longest:
            return False
        key = chain.key(blocks)
        for other in self._prefilling:
            if len(other.chain.tokens) >= stop and other.chain.key(blocks) == key:
                fork = chain.common(other.chain, sequence.reusable_after(other))
                # A resume point that costs memory must gain a whole block.
                gains = self.pool.layout.resumes_anywhere or fork >= hit.tokens + chain.block_size
                if other.writes_cache and fork >= stop and fork > other.computed and gains:
                    other.keep_fork(fork)
                    return True
        return False

    def _keep_forks(self, admitted: list[Sequence]) -> None:
        """A prompt that has just taken the whole budget may pass a fork in this very step."""
        if self.pool.layout.resumes_anywhere:
            return
        for tenant in dict.fromkeys(sequence.tenant for sequence in admitted):
            for sequence in itertools.islice(self._waiting[tenant], LOOKAHEAD):
                self._awaits_prefill(sequence, self.pool.match(sequence.chain, sequence.reusable))

    def _start(self, sequence: Sequence, hit: Hit, planning: _Planning) -> None:
        sequence.cached_length = hit.cached_length
        if sequence.cached_tokens is None and sequence.tier_tokens > hit.tokens:
            sequence.fetching = True
            planning.fetches.append(sequence)
        elif sequence.cached_tokens is None:
            sequence.cached_tokens = hit.tokens
            planning.admitted.append(sequence)
        self.running[sequence] = None
        self._running_by_tenant[sequence.tenant] += 1
        self._turns.start(sequence)
        self._prefilling.append(sequence)

    def _add_drafts(self, spans: list[Span], budget: int) -> None:
        """Lengthen decode spans by their drafts, with whatever budget and blocks are spare."""
        for number in [number for number, span in enumerate(spans) if span.sequence.draft]:
            sequence, start, stop, _ = spans[number]
            if budget > 0:
                size, table = sequence.chain.block_size, sequence.table
                end = stop + min(len(sequence.draft), budget)
                while len(table) * size < end and self.pool.available:
                    self.pool.append_blocks(sequence)
                end = min(end, len(table) * size)
                if end > stop and self.pool.prepare_draft(sequence):
                    spans[number] = Span(sequence, start, end, 1 + end - stop)
                    budget -= end - stop

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.preemptions += 1
        sequence.preemptions += 1
        self._preempted.append(sequence)
        sequence.times_overtaken = MAX_OVERTAKES
        self._queue(sequence)

    def _release(self, sequence: Sequence) -> None:
        stop = sequence.computed
        if sequence.writes_cache and stop % sequence.chain.block_size:
            self.pool.publish(sequence, stop - 1, stop, last=True)
        self.pool.free(sequence)
        del self.running[sequence]
        sequence.fetching = sequence.is_rewound = False
        self._running_by_tenant[sequence.tenant] -= 1
        self._queue(*self._turns.leave(sequence))
