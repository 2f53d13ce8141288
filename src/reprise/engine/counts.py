"""The engine's totals since it started."""

from collections import Counter
from dataclasses import dataclass, field

from reprise.engine.branch import RequestState
from reprise.engine.observer import Observer, StepResult

# A step is timed as prefill if it has this many prompt tokens for each of its sequences.
_PREFILL_TOKENS = 16


@dataclass
class TokenCounts(Observer):
    """A prompt counts once, at its first admission."""

    prompt: int = 0
    queried: int = 0
    hit: int = 0  # In the pool.
    restored: Counter[str] = field(default_factory=Counter)  # By tier.
    generated: int = 0
    computed: int = 0
    prompt_computed: int = 0  # Step by step, so that it shows a long prompt's progress.
    # By tenant, for an estimate of the time that its hits save.
    prefilled: Counter[str] = field(default_factory=Counter)
    prefill_microseconds: Counter[str] = field(default_factory=Counter)

    @property
    def reused(self) -> int:
        return self.hit + self.restored.total()

    def on_admit(self, state: RequestState, restored: Counter[str]) -> None:
        prompt = len(state.request.chain.tokens)
        self.prompt += prompt
        self.hit += state.cached_tokens - restored.total()
        if restored:  # A new object, since another thread may be reading the old one.
            self.restored = self.restored + restored
        if state.reads_cache:
            self.queried += prompt

    def on_step(self, step: StepResult) -> None:
        self.generated += [delta.error for delta in step.deltas].count(None)
        self.computed += step.num_tokens
        self.prompt_computed += step.prompt_tokens
        if step.prompt_tokens >= _PREFILL_TOKENS * len(step.spans):
            prefills = (span for span in step.spans if span.stop - span.start > 1)
            for tenant in {span.sequence.tenant for span in prefills}:
                self.prefilled[tenant] += step.num_tokens
                self.prefill_microseconds[tenant] += round(1e6 * step.seconds)


@dataclass
class DraftCounts(Observer):
    accepted: list[int]  # By position in the draft.
    drafts: int = 0
    tokens: int = 0

    def on_draft(self, proposed: int, accepted: int) -> None:
        self.drafts += 1
        self.tokens += proposed
        for position in range(accepted):
            self.accepted[position] += 1
