"""The step loop: plan, compute, commit."""

import time
from collections import Counter, abc
from concurrent.futures import wait
from contextlib import nullcontext
from operator import attrgetter
from typing import TYPE_CHECKING

from reprise.backends.base import Draw, Drawn, Floats, Runner
from reprise.cache.pool import BlockPool
from reprise.cache.slots import Copy
from reprise.config import EngineConfig
from reprise.engine.adapter_slots import AdapterSlots
from reprise.engine.branch import Branch, RequestState
from reprise.engine.counts import DraftCounts, TokenCounts
from reprise.engine.delta import Delta
from reprise.engine.interrupts import uninterrupted
from reprise.engine.next_turns import NextTurns, Predictor
from reprise.engine.observer import Observer, Observers, StepResult
from reprise.engine.offload import Offload
from reprise.engine.request import Request
from reprise.engine.retention import Deletions, RetentionManager
from reprise.engine.sampling import best_tokens
from reprise.engine.scheduler import Plan, Scheduler, Span
from reprise.engine.scores import ScoreCache
from reprise.engine.sequence import Sequence
from reprise.engine.speculation.speculator import Speculator
from reprise.engine.step import PendingStep, launch
from reprise.errors import GenerationError
from reprise.text.tokenizing.tokenizer import Tokenizer
from reprise.tiers.stack import Tiers

if TYPE_CHECKING:
    from reprise.engine.features import Features


class Engine:
    """Runs requests a step at a time. One thread drives it."""

    def __init__(
        self,
        config: EngineConfig,
        runner: Runner,
        pool: BlockPool,
        tokenizer: Tokenizer | None,
        tiers: Tiers | None = None,
        features: "Features | None" = None,
        adapters: AdapterSlots | None = None,
    ) -> None:
        self.config = config
        self.counts = TokenCounts()
        self._branches: dict[Sequence, Branch] = {}
        drafting = config.drafting
        self._speculator = Speculator(drafting, pool, self._branches) if drafting else None
        longest = drafting.num_speculative_tokens if drafting else 0
        self.draft_counts = DraftCounts(accepted=[0] * longest)
        self.step_tokens = runner.step_tokens - (features.overshoot if features else 0)
        self.scheduler = Scheduler(pool, config.max_num_seqs, self.step_tokens, config.max_loras)
        self.features = features
        self.adapters = adapters
        self.runner = runner
        self.tiers = tiers
        self.scores = ScoreCache()
        self.observers = Observers([self.counts, self.draft_counts, self.scores])
        self.retention = RetentionManager(self.scheduler, tiers, config.pin_quota, self.observers)
        self._offload = Offload(tiers, runner, self.retention, pool) if tiers else None
        self.observers.extend(filter(None, (self._offload, features, self._speculator)))
        self.tokenizer = tokenizer
        self.next_turns: NextTurns | None = None
        self._requests: dict[Request, RequestState] = {}
        self._run: list[Request] = []  # Those of the current call of `run`.
        self._ahead: PendingStep | None = None

    @property
    def has_work(self) -> bool:
        return len(self._branches) > len(self.scheduler.paused)

    def adapter_names(self) -> tuple[set[str], set[str]]:
        """Those of the sequences that run, and of those that wait. Any thread may ask."""
        names: tuple[set[str], set[str]] = set(), set()
        for sequence, branch in self._branches.copy().items():
            if adapter := branch.request.options.adapter:
                names[sequence not in self.scheduler.running].add(adapter.name)
        return names

    def follow_changes(self, observer: Observer) -> None:
        """Add an observer that needs the pool's changes, which are otherwise not recorded."""
        self.observers.append(observer)
        self.scheduler.pool.changes = []

    def compute_next_turns(self, predict: Predictor) -> None:
        """For a driver that gives `next_turns` a step whenever the engine is idle."""
        self.next_turns = NextTurns(self, predict)
        self.observers.append(self.next_turns)

    def compute_unasked(self, plan: Plan, after: RequestState) -> None:
        """Run another scheduler's plan, for the turn after a request that is over."""
        self._drop_ahead()  # All its sequences have stopped, or the engine would not be idle.
        self.observers.notify(lambda observer: observer.on_unasked_step(after))
        self._copy(plan.copies)
        if spans := list(plan.spans):
            slots = self.adapters.of([after.request.options.adapter]) if self.adapters else []
            launch(self.runner, self.scheduler.pool, spans, None, slots).wait()

    def submit(self, request: Request) -> None:
        state = self._requests[request] = RequestState(request)
        self._add_branch(state)
        self.scores.add_waiting(state.branches[0])
        if self._offload:
            self._offload.await_lookup(state)

    def abort(self, request: Request) -> bool:
        """Drop a request, if it is unfinished. What it has computed stays cached."""
        if state := self._requests.get(request):
            self._finish(state, "abort")
        return state is not None

    def pause(self, request: Request) -> None:
        """Set a request aside until its reader has caught up."""
        for branch in self._unfinished(request):
            self._flush_offload(self._requests[request], branch)
            self.scheduler.pause(branch.sequence)

    def resume(self, request: Request) -> None:
        for branch in self._unfinished(request):
            self.scheduler.add(branch.sequence)

    def reset_prefix_cache(
        self, tenant: str | None = None, *, force: bool = False
    ) -> Deletions | None:
        outcomes = self.retention.reset(tenant, force)
        if not self.scheduler.pool.in_use and not self.scheduler.pool.cached:
            self.runner.release_memory()
        return outcomes

    def run(self, requests: list[Request]) -> abc.Generator[Delta, None, None]:
        """Run requests to their end, for a caller that has the engine to itself."""
        self._abort_run()  # Ctrl-C may have come just as the last call was about to.
        self._run = requests
        for lookup in [request.lookup for request in requests if request.lookup]:
            with uninterrupted():
                wait([lookup])  # So hits never vary.
        try:
            with uninterrupted():
                for request in requests:
                    self.submit(request)
            while self.has_work:
                with uninterrupted():
                    deltas = self.step()
                for delta in deltas:
                    if delta.error:
                        raise delta.error
                    yield delta
        finally:
            self._abort_run()
            if self.tiers:
                with uninterrupted():
                    self.tiers.flush()

    def step(self) -> list[Delta]:
        self.retention.expire_pins()
        deltas = self._fail_unseen(self.features.work()) if self.features else []
        pending, self._ahead = self._ahead or self._launch(), None
        if pending:
            if self.runner.draws:
                self.runner.draw([draw for span in pending.spans for draw in self._draws(span)])
                self._ahead = self._launch_ahead(pending)
            deltas += self._complete(pending)
        elif self._offload:
            self._offload.wait()
        self.observers.report_changes(self.scheduler.pool)
        return deltas

    def _fail_unseen(self, sequences: list[Sequence]) -> list[Delta]:
        """End the requests whose picture the tower has failed on, and no others."""
        requests = dict.fromkeys(self._branches[sequence].request for sequence in sequences)
        for request in requests:
            self._finish(self._requests[request], "error")
        message = "The vision tower has failed on a picture. Send a smaller one, or see the log."
        return [Delta(request.id, error=GenerationError(message)) for request in requests]

    def _abort_run(self) -> None:
        with uninterrupted():
            for request in self._run:
                self.abort(request)
            self._run = []

    def _launch(self) -> PendingStep | None:
        # Sequences that share blocks become neighbours, so attention reads those blocks once.
        spans = sorted(self._plan().spans, key=attrgetter("sequence.table"))
        if self.adapters:  # Likewise for an adapter's weights.
            spans.sort(key=lambda span: span.sequence.adapter or "")
        return self._start(spans) if spans else None

    def _start(self, spans: list[Span], after: PendingStep | None = None) -> PendingStep:
        adapters = (self._branches[span.sequence].request.options.adapter for span in spans)
        slots = self.adapters.of(list(adapters)) if self.adapters else []
        return launch(self.runner, self.scheduler.pool, spans, self.features, slots, after)

    def _draws(self, span: Span) -> list[Draw]:
        if span.sequence not in self.scheduler.running:
            return [Draw()] * span.num_logits
        positions = range(span.stop - span.num_logits, span.stop)
        return self._branches[span.sequence].sampler.draws(positions, span.sequence.draft)

    def _launch_ahead(self, pending: PendingStep) -> PendingStep | None:
        """Queue the next step behind this one, so that a GPU never waits for Python."""
        branches = [self._branches[sequence] for sequence in self.scheduler.running]
        # A draft must wait for the token before it.
        if any(branch.is_replaying for branch in branches) or self._drafts():
            return None
        ending = {branch.sequence for branch in branches if branch.is_at_last_token}
        plan = self.scheduler.plan_ahead(pending.spans, ending)
        if not plan.spans:
            return None
        self._copy(plan.copies)
        return self._start(list(plan.spans), pending)

    def _drop_ahead(self) -> None:
        if self._ahead:
            self._ahead.wait()
        self._ahead = None

    def _drafts(self) -> dict[Sequence, list[int]]:
        return self._speculator.drafts(self.scheduler.running) if self._speculator else {}

    def _complete(self, pending: PendingStep) -> list[Delta]:
        logits, drawn = pending.wait()
        deltas: list[Delta] = []
        row = num_tokens = in_prompts = drafted = discarded = 0
        now, running = time.monotonic(), self.scheduler.running
        ready = [own.token for own in drawn] if self.runner.draws else best_tokens(logits)
        for span in pending.spans:
            sequence, start, stop, num_logits = span
            first, row, num_tokens = row, row + num_logits, num_tokens + stop - start
            if sequence not in running:  # It has stopped since the launch, or a sibling has failed.
                continue
            branch, known = self._branches[sequence], len(sequence.chain.tokens)
            if num_logits == 1 and stop == known and branch.takes(ready[first], self.runner.draws):
                deltas.append(branch.append(ready[first], None, now))
                self.scheduler.commit(span)
                if self._offload or branch.finish_reason:
                    self._after_commit(branch, False)
                continue
            deltas += (own := self._commit(span, logits[first:row], drawn[first:row], now))
            in_prompts += max(0, min(stop, len(branch.request.chain.tokens)) - start)
            if (guessed := stop - known) > 0:
                drafted += guessed
                discarded += guessed if sequence.is_rewound else guessed + 1 - len(own)
        counts = num_tokens - discarded, in_prompts, drafted, discarded
        result = StepResult(pending.spans, deltas, now - pending.start_time, *counts)
        self.observers.notify(lambda observer: observer.on_step(result))
        return deltas

    def _commit(
        self, span: Span, logits: Floats, drawn: abc.Sequence[Drawn], now: float
    ) -> list[Delta]:
        """Draw tokens from a computed span, and cache its blocks."""
        branch = self._branches[span.sequence]
        state = self._requests[branch.request]
        drafted = span.stop - len(span.sequence.chain.tokens)
        speculated, before = drafted > 0 and not branch.is_replaying, len(branch.token_ids)
        deltas = branch.advance(span.stop - span.num_logits, logits, drawn, now)
        if deltas and deltas[-1].error:
            self._finish(state, "error")
            return deltas
        if self._ahead and deltas and span.sequence.chain.tokens[-1] != drawn[-1].token:
            self._drop_ahead()  # It has taken a token that was then overruled.
        self.scheduler.commit(span)
        self.scores.save(branch, span.stop - span.num_logits + 1)
        is_first = not state.first_token_time and bool(deltas)
        if speculated:
            accepted = len(branch.token_ids) - before - 1
            self.observers.notify(lambda observer: observer.on_draft(drafted, accepted))
        if is_first:
            deltas[0] = deltas[0]._replace(prefill=state.prefill)
            state.first_token_time = now
        self._after_commit(branch, is_first)
        return deltas

    def _after_commit(self, branch: Branch, is_first: bool) -> None:
        state = self._requests[branch.request]
        if self._offload:
            self._offload.save(state, branch.sequence, now=is_first)
        if is_first:
            self._after_prefill(state)
        if branch.finish_reason:
            self._remove_branch(state, branch)
            if not self._unfinished(state.request):
                self._finish(state, state.branches[0].finish_reason or "stop")

    def _plan(self) -> Plan:
        """Plan the next step, and start the copies and fetches that it needs."""
        if self.next_turns:
            self.next_turns.pause()
        if offload := self._offload:
            offload.take_lookups()
        for sequence, stop, restored in offload.arrivals() if offload else ():
            self.scheduler.restore(sequence, stop)
            self._admit(self._branches[sequence], restored)
        self.scores.supply_waiting()
        for sequence, draft in self._drafts().items():
            sequence.draft = draft
        plan = self.scheduler.plan()
        for sequence in plan.admitted:
            self._admit(self._branches[sequence], Counter())
        if offload:
            for sequence in plan.preempted:
                offload.cancel(sequence)
        self._copy(plan.copies)
        for sequence in plan.fetches:
            assert offload
            offload.fetch(self._requests[self._branches[sequence].request], sequence)
        return plan

    def _copy(self, copies: abc.Sequence[Copy]) -> None:
        with self._offload.paused() if self._offload and copies else nullcontext():
            for source, target in copies:
                self.runner.copy(source, target)

    def _admit(self, branch: Branch, restored: Counter[str]) -> None:
        if branch.index == 0:
            state = self._requests[branch.request]
            state.admit()
            self.observers.notify(lambda observer: observer.on_admit(state, restored))

    def _after_prefill(self, state: RequestState) -> None:
        first = state.branches[0].sequence
        self.observers.notify(lambda observer: observer.on_first_token(state))
        if first.writes_cache:
            self.retention.pin_requested(state.request)
        # The prompt is cached now, so the other branches share it like any other hit.
        for _ in range(1, state.request.params.n):
            self._add_branch(state, sibling=first)

    def _finish(self, state: RequestState, reason: str) -> None:
        for branch in self._unfinished(state.request):
            self._remove_branch(state, branch)
        del self._requests[state.request]
        self.observers.notify(lambda observer: observer.on_finish(state, reason))

    def _unfinished(self, request: Request) -> list[Branch]:
        branches = self._requests[request].branches if request in self._requests else []
        return [branch for branch in branches if branch.sequence in self._branches]

    def _add_branch(self, state: RequestState, sibling: Sequence | None = None) -> None:
        caching, index = self.config.enable_prefix_caching, len(state.branches)
        can_rewind = self.scheduler.pool.layout.can_rewind
        branch = Branch(state.request, index, self.tokenizer, caching, can_rewind)
        if sibling:
            branch.sequence.writes_cache = sibling.writes_cache
            branch.sequence.offloaded_blocks = sibling.offloaded_blocks
        if self.features:
            self.features.add(branch.sequence, state.request)
        self._branches[branch.sequence] = branch
        state.branches.append(branch)
        self.scheduler.add(branch.sequence, sibling=sibling)

    def _remove_branch(self, state: RequestState, branch: Branch) -> None:
        self.observers.notify(lambda observer: observer.on_sequence_end(state, branch.sequence))
        self._flush_offload(state, branch)
        self.scheduler.remove(branch.sequence)
        del self._branches[branch.sequence]

    def _flush_offload(self, state: RequestState, branch: Branch) -> None:
        """End a branch's transfers. This must happen before its blocks can be reused."""
        if self._offload:
            self._offload.cancel(branch.sequence)
            self._offload.save(state, branch.sequence, now=True)
