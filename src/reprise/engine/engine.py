"""The step loop: plan, compute, commit."""

import time
from collections import Counter
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field

from reprise.backends.base import Outcome, Runner
from reprise.cache.pool import BlockPool
from reprise.config import EngineConfig
from reprise.engine.branch import Branch
from reprise.engine.flight import Flight, launch
from reprise.engine.keeper import Deletions, Keeper
from reprise.engine.offload import Offload
from reprise.engine.request import Delta, Request
from reprise.engine.scheduler import Plan, Scheduler, Span
from reprise.engine.sequence import Sequence
from reprise.engine.speculation import DraftCounts
from reprise.engine.witness import Witness, Witnesses
from reprise.text.tokenizer import Tokenizer
from reprise.tiers.stack import Tiers

_PREFILL_TOKENS = 16  # For each sequence, in a step that is timed as prefill.


@dataclass
class Counts:
    """Totals since the start, in tokens. A prompt counts once, at its first admission."""

    prompt: int = 0
    queried: int = 0
    hit: int = 0  # In the pool.
    generated: int = 0
    computed: int = 0
    # By tenant: the tokens of the steps that did little but its prefill, and their time.
    prefilled: Counter[str] = field(default_factory=Counter)
    prefill_microseconds: Counter[str] = field(default_factory=Counter)
    restored: Counter[str] = field(default_factory=Counter)  # By tier.

    @property
    def reused(self) -> int:
        return self.hit + self.restored.total()


class Engine:
    """Runs requests a step at a time. One thread drives it."""

    def __init__(
        self,
        config: EngineConfig,
        runner: Runner,
        pool: BlockPool,
        tokenizer: Tokenizer | None,
        tiers: Tiers | None = None,
    ) -> None:
        self.config = config
        self.counts = Counts()
        self._speculation = config.speculation if pool.can_rewind else None
        longest = self._speculation.num_speculative_tokens if self._speculation else 0
        self.draft_counts = DraftCounts(accepted=[0] * longest)
        self.scheduler = Scheduler(pool, config.max_num_seqs, runner.step_tokens)
        self.runner = runner
        self.tiers = tiers
        self.witnesses = Witnesses()
        self.keeper = Keeper(self.scheduler, tiers, config.pin_quota, self.witnesses)
        self._offload = Offload(tiers, runner, self.keeper, pool) if tiers else None
        self.tokenizer = tokenizer
        self._branches: dict[Sequence, Branch] = {}
        self._requests: dict[Request, list[Branch]] = {}  # With their unfinished branches.
        self._ahead: Flight | None = None

    @property
    def has_work(self) -> bool:
        return len(self._branches) > len(self.scheduler.paused)

    def follow_changes(self, witness: Witness) -> None:
        """Add a witness that needs the pool's changes, which are otherwise not recorded."""
        self.witnesses.append(witness)
        self.scheduler.pool.changes = []

    def submit(self, request: Request) -> None:
        self._requests[request] = []
        self._open(request, 0)

    def abort(self, request: Request) -> bool:
        """Drop a request, if it is unfinished. What it has computed stays cached."""
        branches = self._requests.pop(request, [])
        for branch in branches:
            self._close(branch)
        if branches:
            self.witnesses.tell(lambda witness: witness.ended(request))
        return bool(branches)

    def pause(self, request: Request) -> None:
        """Set a request aside until its reader has caught up."""
        for branch in self._requests.get(request, ()):
            self._leave_tiers(branch)
            self.scheduler.pause(branch.sequence)

    def resume(self, request: Request) -> None:
        for branch in self._requests.get(request, ()):
            self.scheduler.add(branch.sequence)

    def reset_prefix_cache(
        self, tenant: str | None = None, *, force: bool = False
    ) -> Deletions | None:
        outcomes = self.keeper.reset(tenant, force)
        if not self.scheduler.pool.in_use and not self.scheduler.pool.cached:
            self.runner.release_memory()
        return outcomes

    def run(self, requests: list[Request]) -> Generator[Delta, None, None]:
        """See requests through, for a caller that has the engine to itself."""
        try:
            for request in requests:
                self.submit(request)
            while self.has_work:
                for delta in self.step():
                    if delta.error:
                        raise delta.error
                    yield delta
        finally:
            for request in requests:
                self.abort(request)
            if self.tiers:
                self.tiers.flush()

    def step(self) -> list[Delta]:
        deltas = self._step()
        self.witnesses.catch_up(self.scheduler.pool)
        return deltas

    def _step(self) -> list[Delta]:
        self.keeper.expire_pins()
        flight, self._ahead = self._ahead or self._launch(), None
        if not flight:
            if self._offload:
                self._offload.wait()
            return []
        self._ahead = self._launch_ahead(flight) if self.runner.draws else None
        logits, drawn = flight.land()
        row, now = 0, time.monotonic()
        self._count_step(flight.spans, now - flight.began)

        deltas: list[Delta] = []
        for span in flight.spans:
            rows = slice(row, row := row + span.scored)
            # It may have stopped since the launch, or a sibling may have failed in this loop.
            if span.sequence in self.scheduler.running:
                deltas += self._commit(span, Outcome(logits[rows], drawn[rows]), now)
        return deltas

    def _launch(self) -> Flight | None:
        # Sequences that share blocks become neighbours, so attention reads those blocks once.
        spans = sorted(self._plan().spans, key=lambda span: span.sequence.table)
        return launch(self.runner, spans, self._branches) if spans else None

    def _launch_ahead(self, flight: Flight) -> Flight | None:
        """Queue the next step behind this one, so that a GPU never waits for Python."""
        branches = [self._branches[sequence] for sequence in self.scheduler.running]
        if not all(branch.can_run_ahead for branch in branches):
            return None
        ending = {branch.sequence for branch in branches if branch.is_at_last_token}
        spans = self.scheduler.plan_ahead(flight.spans, ending)
        return launch(self.runner, spans, self._branches, flight) if spans else None

    def _count_step(self, spans: list[Span], seconds: float) -> None:
        tokens = sum(span.stop - span.start for span in spans)
        self.counts.computed += tokens
        if tokens >= _PREFILL_TOKENS * len(spans):
            for tenant in {span.sequence.tenant for span in spans if span.stop - span.start > 1}:
                self.counts.prefilled[tenant] += tokens
                self.counts.prefill_microseconds[tenant] += round(1e6 * seconds)

    def _plan(self) -> Plan:
        """The next step, with its blocks made ready."""
        offload = self._offload
        for sequence, stop, restored in offload.arrivals() if offload else ():
            self.scheduler.restore(sequence, stop)
            self._count_admission(self._branches[sequence], restored)
        plan = self.scheduler.plan()
        for sequence in plan.admitted:
            self._count_admission(self._branches[sequence], Counter())
        if offload:
            for sequence in plan.preempted:
                offload.cancel(sequence)
        self._copy(plan.copies)
        if self.runner.extras:
            self.runner.extras.discard(*plan.vacancies)
        for sequence in plan.fetches:
            assert offload
            offload.fetch(self._branches[sequence].request, sequence)
        return plan

    def _copy(self, copies: Iterable[tuple[int, int]]) -> None:
        for source, target in copies:
            self.runner.copy(source, target)

    def _open(self, request: Request, index: int, sibling: Sequence | None = None) -> None:
        caching = self.config.enable_prefix_caching
        branch = Branch(request, index, self.tokenizer, caching, self._speculation)
        if sibling:
            branch.sequence.writes_cache = sibling.writes_cache
            branch.sequence.offloaded_blocks = sibling.offloaded_blocks
        self._branches[branch.sequence] = branch
        self._requests[request].append(branch)
        self.scheduler.add(branch.sequence, sibling=sibling)

    def _close(self, branch: Branch) -> None:
        self.witnesses.tell(lambda witness: witness.leaving(branch.request, branch.sequence))
        self._leave_tiers(branch)
        self.scheduler.remove(branch.sequence)
        del self._branches[branch.sequence]

    def _leave_tiers(self, branch: Branch) -> None:
        """Before anything else is written to the branch's blocks."""
        if self._offload:
            self._offload.cancel(branch.sequence)
            self._offload.save(branch.request, branch.sequence, now=True)

    def _count_admission(self, branch: Branch, restored: Counter[str]) -> None:
        if branch.output.index:
            return
        sequence, result = branch.sequence, branch.request.result
        prompt = len(result.prompt_token_ids)
        result.metrics.scheduled_ts = time.monotonic()
        result.num_cached_tokens = sequence.cached_tokens or 0
        if sequence.writes_cache:
            result.num_cache_creation_tokens = prompt - result.num_cached_tokens
        self.counts.prompt += prompt
        self.counts.hit += result.num_cached_tokens - restored.total()
        if restored:  # A new object, since another thread may be reading the old.
            self.counts.restored = self.counts.restored + restored
        if sequence.reads_cache and result.prompt_logprobs is None:
            self.counts.queried += prompt
        self.witnesses.tell(lambda witness: witness.admitted(branch.request, sequence, restored))

    def _commit(self, span: Span, outcome: Outcome, now: float) -> list[Delta]:
        branch = self._branches[span.sequence]
        request, metrics = branch.request, branch.request.result.metrics
        drafted = span.stop - len(span.sequence.chain.tokens)
        resuming = branch.is_resuming
        deltas = branch.advance(span.stop - span.scored, *outcome, now)
        if deltas and deltas[-1].error:
            self.counts.generated += len(deltas) - 1
            self.abort(request)
            return deltas
        self.scheduler.commit(span)
        first = bool(deltas) and not metrics.first_token_ts
        if self._offload:
            self._copy(self.scheduler.pool.take_copies())  # Their targets may be exported now.
            self._offload.save(request, span.sequence, now=first)
        if not deltas:
            return deltas

        self.counts.generated += len(deltas)
        if drafted > 0 and not resuming:
            self.draft_counts.record(drafted, len(deltas) - 1)
        metrics.last_token_ts = now
        if first:
            metrics.first_token_ts = now
            self.witnesses.tell(lambda witness: witness.answering(request, span.sequence))
            if span.sequence.writes_cache:
                self.keeper.pin_marked(request)
            # The prompt is cached now, so the other branches share it like any other hit.
            for index in range(1, request.params.n):
                self._open(request, index, sibling=branch.sequence)
        if branch.output.finish_reason:
            self._close(branch)
            self._requests[request].remove(branch)
            if not self._requests[request]:
                del self._requests[request]
                request.result.finished = True
                self.witnesses.tell(lambda witness: witness.ended(request))
                deltas[-1] = deltas[-1]._replace(last=True)
        return deltas
