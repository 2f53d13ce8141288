"""Choosing each step's drafts, so that the step gives the most tokens for its time."""

import time
from collections.abc import Collection, Mapping

from reprise.cache.pool import BlockPool
from reprise.config import DraftLimits
from reprise.engine.branch import Branch, RequestState
from reprise.engine.observer import Observer, StepResult
from reprise.engine.sequence import Sequence
from reprise.engine.speculation.drafter import Drafter, Guess
from reprise.engine.speculation.prices import RowPrices
from reprise.engine.speculation.texts import LONGEST_MATCH, EarlierAnswers

_HOPELESS = 0.95  # If a guess would have to be likelier than this, none is even made.
_ROUNDS = 3


class Speculator(Observer):
    def __init__(
        self, settings: DraftLimits, pool: BlockPool, branches: Mapping[Sequence, Branch]
    ) -> None:
        self._settings, self._pool, self._branches = settings, pool, branches
        self._drafters: dict[Sequence, Drafter] = {}
        self._answers, self._prices = EarlierAnswers(), RowPrices()
        self._last_step_end = 0.0

    def drafts(self, running: Collection[Sequence]) -> dict[Sequence, list[int]]:
        """A row is worth its time if its odds beat what the step would make of that time."""
        if not running:
            return {}
        # Without rewinding, the right part of a draft that ends wrongly is computed twice.
        price = self._prices.of(len(running)) * (1 if self._pool.layout.can_rewind else 1.5)
        if (floor := price * len(running)) > _HOPELESS:
            return {}
        guesses = self._guesses(running, floor)
        odds = [chance for guess in guesses.values() for chance in guess.odds]
        for _ in range(_ROUNDS if odds else 0):
            odds = [chance for chance in odds if chance > floor]
            floor = max(floor, price * (len(running) + sum(odds)) / (1 + price * len(odds)))
        drafts = {s: own.tokens[: sum(p > floor for p in own.odds)] for s, own in guesses.items()}
        return {sequence: draft for sequence, draft in drafts.items() if draft}

    def on_step(self, step: StepResult) -> None:
        now = time.monotonic()
        # A step that was queued behind another began only once that one had ended.
        seconds, self._last_step_end = min(step.seconds, now - self._last_step_end), now
        if step.only_decodes:
            self._prices.note(len(step.spans), step.drafted, seconds)

    def on_sequence_end(self, state: RequestState, sequence: Sequence) -> None:
        self._drafters.pop(sequence, None)
        chain, prompt = sequence.chain, len(state.request.chain.tokens)
        if sequence.writes_cache and len(chain.tokens) > prompt + 1:
            answer = chain.tokens[max(0, prompt - LONGEST_MATCH // 4) :]
            self._answers.add(state.request.options.namespace.realm, chain.root, answer)

    def on_cache_cleared(self, tenant: str | None, wholly: bool) -> None:
        self._answers.forget(tenant)

    def _guesses(self, running: Collection[Sequence], floor: float) -> dict[Sequence, Guess]:
        # Where only long matches can pay, one is still there a few tokens later.
        guesses, patience = {}, 1 if floor < 0.5 else 4
        for sequence in running:
            branch = self._branches[sequence]
            if most := min(branch.room_for_draft, self._settings.num_speculative_tokens):
                guess = self._drafter(branch).guess(most, floor, patience)
                if guess.tokens:
                    guesses[sequence] = guess
        return guesses

    def _drafter(self, branch: Branch) -> Drafter:
        if branch.sequence not in self._drafters:
            sources = self._pool.index, self._answers, self._settings.prompt_lookup_min
            self._drafters[branch.sequence] = Drafter(branch, *sources)
        return self._drafters[branch.sequence]
