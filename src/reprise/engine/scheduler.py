"""Deciding what each step computes. Integers only: no tensors, I/O, threads or clock."""

import itertools
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from reprise.cache.forest import Forest
from reprise.cache.lease import Hit, Route
from reprise.cache.pool import BlockPool, Vacancies
from reprise.engine.queue import PATIENCE, WINDOW, WaitingQueue
from reprise.engine.sequence import Sequence

# A row of logits is as wide as the vocabulary, so a prompt that wants all goes in small chunks.
MAX_SCORED = 64


@dataclass(slots=True)
class Span:
    """Positions to compute, the last `scored` of them with logits. It may end in draft tokens."""

    sequence: Sequence
    start: int
    stop: int
    scored: int
    route: Route | None = None  # For recurrent layers.


@dataclass(frozen=True, slots=True)
class Plan:
    copies: tuple[tuple[int, int], ...]  # (from, to) blocks, to copy first and in this order.
    vacancies: Vacancies  # To give back after the copies.
    spans: tuple[Span, ...]
    admitted: tuple[Sequence, ...]  # For the first time.
    fetches: tuple[Sequence, ...]  # To fill from the tiers, after the copies. See `restore`.
    preempted: tuple[Sequence, ...]  # Their fetches must stop before the copies.


@dataclass(slots=True)
class _Planning:
    """A plan in the making."""

    budget: int
    grants: dict[Sequence, int] = field(default_factory=dict)
    copies: list[tuple[int, int]] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)
    fetches: list[Sequence] = field(default_factory=list)

    def grant(self, sequence: Sequence, reserve: int) -> None:
        """Give the sequence what it owes, but leave `reserve` tokens of the budget."""
        granted = self.grants.get(sequence, 0)
        wanted = min(sequence.owed, sequence.unscored + MAX_SCORED - sequence.computed) - granted
        if (tokens := min(wanted, self.budget - reserve)) > 0 and not sequence.fetching:
            self.grants[sequence] = granted + tokens
            self.budget -= tokens


class Scheduler:
    """Each step is a `plan`, then a `commit` of each of its spans once they are computed.

    A sequence must fit the pool on its own. Then the most senior one always makes progress.
    """

    def __init__(self, pool: BlockPool, max_sequences: int, step_tokens: int) -> None:
        self.pool = pool
        self.preemptions = 0
        self.running: dict[Sequence, None] = {}
        self.paused: set[Sequence] = set()
        self._waiting: dict[str, WaitingQueue] = {}
        self._max_sequences = min(max_sequences, step_tokens)
        self._step_tokens = step_tokens
        self._arrivals = itertools.count()
        self._shares: Counter[str] = Counter()  # Running sequences by tenant.
        self._prefilling: list[Sequence] = []
        self._preempted: list[Sequence] = []  # Since the last plan.
        self._need_block: list[Sequence] = []  # For their newest token.
        self._refused: str | None = None  # The tenant for whom the last plan had no room.
        self._stuck = False  # Whether those who wait still would, were a step planned now.

    @property
    def num_waiting(self) -> int:
        # Metrics ask from another thread, so the dict is copied in one step.
        return sum(map(len, list(self._waiting.values())))

    def add(self, sequence: Sequence, *, sibling: Sequence | None = None) -> None:
        """Queue a sequence, at the back or, for a branch, in its sibling's place."""
        self.paused.discard(sequence)
        self._stuck = False
        sequence.arrival = sibling.arrival if sibling else next(self._arrivals)
        self._waiting.setdefault(sequence.tenant, WaitingQueue()).add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence, finished or not. What it has computed stays cached."""
        if sequence in self.running:
            self._release(sequence)
        elif sequence in self.paused:
            self.paused.remove(sequence)
        else:
            self._waiting[sequence.tenant].remove(sequence)
        self._stuck = False

    def plan(self) -> Plan:
        self._even_out_tenants()
        self._grow()
        # Sequences that owe one token always get it, so streams flow beside any prefill.
        spans = []
        self._prefilling = []
        for sequence in self.running:
            start = sequence.computed
            if start + 1 == len(sequence.chain.tokens):
                spans.append(Span(sequence, start, start + 1, 1))
            else:
                self._prefilling.append(sequence)
        planning = _Planning(self._step_tokens - len(spans))
        self._share_budget(planning)
        if self.pool.is_hybrid:
            self._foresee_forks(planning.admitted)
        self._add_drafts(spans, planning.budget)
        for sequence, tokens in planning.grants.items():
            stop = sequence.computed + tokens
            spans.append(Span(sequence, sequence.computed, stop, max(0, stop - sequence.unscored)))
        for span in spans:
            if lease := span.sequence.lease:
                span.route = lease.route(span.start, span.stop, span.sequence.writes_cache)
        self._stuck = self._refused is not None and not self._is_uneven(self._refused)
        preempted, self._preempted = tuple(self._preempted), []
        return Plan(
            copies=(*self.pool.take_copies(), *planning.copies),
            vacancies=self.pool.take_vacancies(),
            spans=tuple(spans),
            admitted=tuple(planning.admitted),
            fetches=tuple(planning.fetches),
            preempted=preempted,
        )

    def plan_ahead(self, spans: list[Span], ending: Container[Sequence]) -> list[Span]:
        """The step after these spans, which are not yet committed, if it is certain.

        It is when each sequence is about to get one token, and so to owe one. A span is simply not
        committed if its sequence has stopped running by then.
        """
        spans = [span for span in spans if span.sequence in self.running]
        if len(spans) < len(self.running) or (self.num_waiting and not self._stuck):
            return []
        if any(span.stop != len(span.sequence.chain.tokens) for span in spans):
            return []
        going = [span.sequence for span in spans if span.sequence not in ending]
        short = [s for s in going if len(s.chain.tokens) == len(s.table) * s.chain.block_size]
        if len(short) > self.pool.available:
            return []
        for sequence in short:
            sequence.table.append(self.pool.allocate(sequence.tenant))
        return [Span(s, len(s.chain.tokens), len(s.chain.tokens) + 1, 1) for s in going]

    def restore(self, sequence: Sequence, stop: int) -> None:
        """End a fetch that has reached `stop`. That completes the sequence's admission."""
        if stop > sequence.computed:
            if sequence.writes_cache:
                self.pool.publish(sequence.chain, sequence.table, sequence.computed, stop)
            if sequence.lease:
                sequence.lease.restored(stop)
        sequence.computed = sequence.cached_tokens = stop
        sequence.fetching = False

    def commit(self, span: Span) -> None:
        """Record a computed span, after the tokens drawn from it have joined its chain.

        Drafts that were rejected lie past the chain's end, so they never reach the cache.
        """
        sequence, start, chain = span.sequence, span.start, span.sequence.chain
        computed = sequence.computed = min(span.stop, len(chain.tokens) - 1)
        if span.scored:
            sequence.unscored = computed
        if computed == len(sequence.table) * chain.block_size:
            self._need_block.append(sequence)
        # A prompt's last tokens are worth finding at once. An answer's can wait for a full block.
        at_once = span.scored and computed - start != 1
        visible = computed if at_once else computed - computed % chain.block_size
        if visible > start and sequence.writes_cache:
            self.pool.publish(chain, sequence.table, start, visible)
        if sequence.lease:
            sequence.lease.computed(start, computed, sequence.writes_cache)

    def reset(self, tenant: str | None = None, *, force: bool = False) -> bool:
        """Empty one tenant's cache, or all. Unless forced, not while its sequences hold blocks."""
        if not force and any(tenant in (None, sequence.tenant) for sequence in self.running):
            return False
        # Work that began before the reset must not put its prefix back.
        for sequence in self._everybody():
            sequence.writes_cache &= tenant not in (None, sequence.tenant)
        self.pool.forget(self.pool.labels(tenant))
        return True

    def drop(self, keys: Container[bytes]) -> None:
        """Forget these blocks, and all that continue them."""
        for sequence in self._everybody():
            chain = sequence.chain
            whole = chain.keys(len(chain.tokens) // chain.block_size)
            sequence.writes_cache &= not any(key in keys for key in whole)
        forest = Forest(self.pool.labels())
        self.pool.forget(forest.subtrees([key for key in forest.labels if key in keys]).values())

    def pause(self, sequence: Sequence) -> None:
        """Set a sequence aside, as if preempted, until it is added again."""
        self.remove(sequence)
        self.paused.add(sequence)

    def _everybody(self) -> Iterator[Sequence]:
        return itertools.chain(self.running, self.paused, *self._waiting.values())

    def _grow(self) -> None:
        """Find a block for each sequence whose newest token needs one, preempting if need be."""
        short, self._need_block = self._need_block, []
        for sequence in short:
            while sequence in self.running and not self.pool.available:
                self._preempt(self._victim())
            if sequence in self.running:
                sequence.table.append(self.pool.allocate(sequence.tenant))

    def _even_out_tenants(self) -> None:
        """Make room for a tenant that was refused while another runs much more."""
        refused, self._refused = self._refused, None
        if refused is not None and self._waiting.get(refused) and self._is_uneven(refused):
            self._preempt(self._victim())

    def _is_uneven(self, tenant: str) -> bool:
        return max(self._shares.values(), default=0) > self._shares[tenant] + 1

    def _victim(self) -> Sequence:
        return max(self.running, key=lambda s: (self._shares[s.tenant], s.seniority))

    def _share_budget(self, planning: _Planning) -> None:
        """Give every tenant an equal share, then offer each what the others left."""
        self._waiting = {tenant: queue for tenant, queue in self._waiting.items() if queue}
        heads = {tenant: next(iter(queue)).arrival for tenant, queue in self._waiting.items()}
        heads |= {s.tenant: s.arrival for s in self._prefilling if s.tenant not in heads}
        tenants = sorted(heads, key=lambda tenant: (self._shares[tenant], heads[tenant]))
        for served, tenant in enumerate(tenants):
            later = len(tenants) - served - 1
            self._serve(tenant, planning, reserve=planning.budget * later // (later + 1))
        for tenant in tenants[:-1]:
            self._serve(tenant, planning, reserve=0)

    def _serve(self, tenant: str, planning: _Planning, reserve: int) -> None:
        """Spend the budget, down to `reserve`, on one tenant's prompts."""
        begun = [sequence for sequence in self._prefilling if sequence.tenant == tenant]
        if begun:
            # Up to half may go to requests that it answers outright, so that a hit need not sit
            # out somebody's long prefill.
            self._admit(tenant, planning, (planning.budget + reserve + 1) // 2, outright=True)
        for sequence in begun:
            planning.grant(sequence, reserve)
        self._admit(tenant, planning, reserve, outright=False)

    def _admit(self, tenant: str, planning: _Planning, reserve: int, outright: bool) -> None:
        queue = self._waiting.get(tenant)
        if not queue or not self._may_admit(tenant, planning, reserve):
            return
        for sequence in queue.candidates(lambda s: self.pool.cached_blocks(s.chain, s.reusable)):
            chain = sequence.chain
            if (hit := self._hit_unless_waiting(sequence)) is None:
                continue
            if outright and len(chain.tokens) - hit.tokens > planning.budget - reserve:
                continue
            # The whole prompt gets its blocks now, so a prefill never stalls half done.
            table = self.pool.claim(hit, -(-len(chain.tokens) // chain.block_size), tenant)
            if table is None:
                self._refused = tenant
                return
            queue.take(sequence)
            self._start(sequence, hit, table, planning)
            planning.grant(sequence, reserve)
            if not queue or not self._may_admit(tenant, planning, reserve):
                return

    def _may_admit(self, tenant: str, planning: _Planning, reserve: int) -> bool:
        # Once one tenant is refused, those with more running may not take the room it waits for.
        if self._refused is None and len(self.running) >= self._max_sequences:
            self._refused = tenant
        return self._refused is None and planning.budget > reserve

    def _hit_unless_waiting(self, sequence: Sequence) -> Hit | None:
        """None while a running prompt computes what would make the hit longer.

        Most models can resume from any block. A hybrid must be told to keep the place of the fork.
        """
        if self.pool.is_hybrid:
            hit = self.pool.match(sequence.chain, sequence.reusable)
            return None if self._arrange_fork(sequence, hit) else hit
        if self._is_being_computed(sequence):
            return None
        return self.pool.match(sequence.chain, sequence.reusable)

    def _is_being_computed(self, sequence: Sequence) -> bool:
        """Whether a running prompt is about to publish the next block that this one needs."""
        chain = sequence.chain
        blocks = self.pool.cached_blocks(chain, sequence.reusable) + 1
        stop = blocks * chain.block_size
        return stop <= sequence.reusable and any(
            other.writes_cache
            and other.computed < stop <= len(other.chain.tokens)
            and other.chain.key(blocks) == chain.key(blocks)
            for other in self._prefilling
        )

    def _arrange_fork(self, sequence: Sequence, hit: Hit) -> bool:
        """Tell a running prompt where this one parts from it, if it has yet to get there."""
        for other in self._prefilling:
            if other.lease and other.writes_cache:
                fork = sequence.chain.common(other.chain, sequence.reusable)
                if fork > other.computed and fork >= hit.tokens + sequence.chain.block_size:
                    other.lease.fork(fork)
                    return True
        return False

    def _foresee_forks(self, admitted: list[Sequence]) -> None:
        """A prompt that has just taken the whole budget may pass a fork in this very step."""
        for tenant in dict.fromkeys(sequence.tenant for sequence in admitted):
            for sequence in itertools.islice(self._waiting[tenant], WINDOW):
                self._arrange_fork(sequence, self.pool.match(sequence.chain, sequence.reusable))

    def _start(self, sequence: Sequence, hit: Hit, table: list[int], planning: _Planning) -> None:
        sequence.table.extend(table)
        sequence.computed, sequence.reach = hit.tokens, hit.reach
        sequence.lease = self.pool.lease(
            sequence.chain, sequence.table, hit, sequence.resume_points
        )
        if hit.donor is not None:
            planning.copies.append((hit.donor, table[len(hit.blocks)]))
        if sequence.cached_tokens is None and sequence.tier_tokens > hit.tokens:
            sequence.fetching = True
            planning.fetches.append(sequence)
        elif sequence.cached_tokens is None:
            sequence.cached_tokens = hit.tokens
            planning.admitted.append(sequence)
        self.running[sequence] = None
        self._shares[sequence.tenant] += 1
        self._prefilling.append(sequence)

    def _add_drafts(self, spans: list[Span], budget: int) -> None:
        """Lengthen decode spans by their drafts, with whatever budget and blocks are spare."""
        if not self.pool.can_rewind:
            return
        for span in [span for span in spans if span.sequence.draft]:
            sequence, start, stop = span.sequence, span.start, span.stop
            size, table = sequence.chain.block_size, sequence.table
            end = stop + min(len(sequence.draft), budget)
            while len(table) * size < end and self.pool.available:
                table.append(self.pool.allocate(sequence.tenant))
            end = min(end, len(table) * size)
            span.stop, span.scored = end, end - start
            budget -= end - stop

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.preemptions += 1
        self._preempted.append(sequence)
        sequence.passed_over = PATIENCE
        self._waiting.setdefault(sequence.tenant, WaitingQueue()).add(sequence)

    def _release(self, sequence: Sequence) -> None:
        stop = sequence.computed
        if sequence.writes_cache and stop % sequence.chain.block_size:
            self.pool.publish(sequence.chain, sequence.table, stop - 1, stop, last=True)
        if sequence.lease:
            sequence.lease.end(stop, sequence.writes_cache)
        self.pool.release(sequence.table)
        del sequence.table[:], self.running[sequence]
        sequence.computed, sequence.fetching, sequence.lease = 0, False, None
        self._shares[sequence.tenant] -= 1
