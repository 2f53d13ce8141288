"""The step loop: plan, compute, commit."""

import time
from array import array
from dataclasses import dataclass

from reprise.backends.base import Batch, Runner
from reprise.cache.pool import BlockPool
from reprise.config import EngineConfig
from reprise.engine.branch import Branch
from reprise.engine.request import Delta, Request
from reprise.engine.sampling import Row
from reprise.engine.scheduler import Scheduler, Span
from reprise.engine.sequence import Sequence
from reprise.engine.speculation import DraftCounts
from reprise.errors import GenerationError
from reprise.text.tokenizer import Tokenizer


@dataclass
class Counts:
    """Totals since the start, in tokens. A prompt counts once, at its first admission."""

    prompt: int = 0
    queried: int = 0
    hit: int = 0
    generated: int = 0
    computed: int = 0


class Engine:
    """Runs requests a step at a time. One thread drives it."""

    def __init__(
        self, config: EngineConfig, runner: Runner, blocks: int, tokenizer: Tokenizer | None
    ) -> None:
        self.config = config
        self.counts = Counts()
        self._speculation = config.speculation
        longest = self._speculation.num_speculative_tokens if self._speculation else 0
        self.draft_counts = DraftCounts(accepted=[0] * longest)
        self.scheduler = Scheduler(BlockPool(blocks), config.max_num_seqs, config.step_tokens)
        self.runner = runner
        self._tokenizer = tokenizer
        self._branches: dict[Sequence, Branch] = {}
        self._requests: dict[Request, list[Branch]] = {}  # With their unfinished branches.
        self._paused: set[Sequence] = set()

    @property
    def has_work(self) -> bool:
        return len(self._branches) > len(self._paused)

    def submit(self, request: Request) -> None:
        self._requests[request] = []
        self._open(request, 0)

    def abort(self, request: Request) -> bool:
        """Drop a request, if it is unfinished. What it has computed stays cached."""
        branches = self._requests.pop(request, [])
        for branch in branches:
            self._close(branch)
        return bool(branches)

    def pause(self, request: Request) -> None:
        """Set a request aside, as if preempted, until its reader has caught up."""
        for branch in self._requests.get(request, ()):
            self.scheduler.remove(branch.sequence)
            self._paused.add(branch.sequence)

    def resume(self, request: Request) -> None:
        for branch in self._requests.get(request, ()):
            self._paused.remove(branch.sequence)
            self.scheduler.add(branch.sequence)

    def reset_prefix_cache(self, tenant: str | None = None, *, force: bool = False) -> bool:
        done = self.scheduler.reset(tenant, force=force)
        for sequence in self._paused:
            if done and tenant in (None, sequence.tenant):
                sequence.writes_cache = False
        if not self.scheduler.pool.in_use and not self.scheduler.pool.cached:
            self.runner.release_memory()
        return done

    def step(self) -> list[Delta]:
        plan = self.scheduler.plan()
        for sequence in plan.admitted:
            self._count_admission(self._branches[sequence])
        # Sequences that share blocks become neighbours, so attention reads those blocks once.
        spans = sorted(plan.spans, key=lambda span: span.sequence.table)
        batch = _batch(spans)
        logits = self.runner.run(plan.copies, batch)
        self.counts.computed += len(batch.tokens)

        deltas: list[Delta] = []
        row, now = 0, time.monotonic()
        for span in spans:
            # A branch is gone if a sibling has failed earlier in this loop.
            if branch := self._branches.get(span.sequence):
                deltas += self._commit(branch, span, logits[row : row + span.scored], now)
            row += span.scored
        return deltas

    def _open(self, request: Request, index: int, sibling: Sequence | None = None) -> None:
        caching = self.config.enable_prefix_caching
        branch = Branch(request, index, self._tokenizer, caching, self._speculation)
        if sibling:
            branch.sequence.writes_cache = sibling.writes_cache
        self._branches[branch.sequence] = branch
        self._requests[request].append(branch)
        self.scheduler.add(branch.sequence, sibling=sibling)

    def _close(self, branch: Branch) -> None:
        if branch.sequence in self._paused:
            self._paused.remove(branch.sequence)
        else:
            self.scheduler.remove(branch.sequence)
        del self._branches[branch.sequence]

    def _count_admission(self, branch: Branch) -> None:
        if branch.output.index:
            return
        sequence, result = branch.sequence, branch.request.result
        prompt = len(result.prompt_token_ids)
        result.metrics.scheduled_ts = time.monotonic()
        result.num_cached_tokens = sequence.cached_tokens or 0
        if sequence.writes_cache:
            result.num_cache_creation_tokens = prompt - result.num_cached_tokens
        self.counts.prompt += prompt
        self.counts.hit += result.num_cached_tokens
        if sequence.reads_cache and result.prompt_logprobs is None:
            self.counts.queried += prompt

    def _commit(self, branch: Branch, span: Span, logits: Row, now: float) -> list[Delta]:
        request, metrics = branch.request, branch.request.result.metrics
        drafted = span.stop - len(span.sequence.chain.tokens)
        try:
            deltas = branch.advance(span.stop - span.scored, logits, now)
        except GenerationError as error:
            self.abort(request)
            return [Delta(request, branch.output.index, last=True, error=error)]
        self.scheduler.commit(span)
        if not deltas:
            return deltas

        self.counts.generated += len(deltas)
        if drafted > 0:
            self.draft_counts.record(drafted, len(deltas) - 1)
        metrics.last_token_ts = now
        if not metrics.first_token_ts:
            metrics.first_token_ts = now
            # The prompt is cached now, so the other branches share it like any other hit.
            for index in range(1, request.params.n):
                self._open(request, index, sibling=branch.sequence)
        if branch.output.finish_reason:
            self._close(branch)
            self._requests[request].remove(branch)
            if not self._requests[request]:
                del self._requests[request]
                request.result.finished = True
                deltas[-1] = deltas[-1]._replace(last=True)
        return deltas


def _batch(spans: list[Span]) -> Batch:
    tokens, tables = array("I"), array("i")
    for span in spans:
        known = span.sequence.chain.tokens
        tokens += known[span.start : span.stop]
        if span.stop > len(known):
            tokens.extend(span.sequence.draft[: span.stop - len(known)])
        tables += span.sequence.table
    return Batch(
        tokens=tokens,
        starts=[span.start for span in spans],
        counts=[span.stop - span.start for span in spans],
        scored=[span.scored for span in spans],
        table_sizes=[len(span.sequence.table) for span in spans],
        tables=tables,
    )
