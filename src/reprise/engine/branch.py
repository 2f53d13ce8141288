"""The engine's state for a running request, and for each of its `n` answers."""

import time
from collections import abc
from dataclasses import dataclass, field
from functools import partial

from reprise.backends.base import Drawn
from reprise.cache.sequence import RetentionPriority
from reprise.engine.delta import Delta, Prefill
from reprise.engine.request import Request
from reprise.engine.sampling import Row, Sampler, top_logprobs
from reprise.engine.scheduler import MAX_LOGIT_ROWS
from reprise.engine.sequence import Sequence
from reprise.errors import GenerationError
from reprise.outputs import Logprob, Scores
from reprise.text.parsing.reasoning import reasoning_tracker
from reprise.text.tokenizing.detokenizer import Detokenizer
from reprise.text.tokenizing.stops import StopScanner
from reprise.text.tokenizing.tokenizer import Tokenizer
from reprise.tiers.tier import TierLookup


class Branch:
    """One of a request's answers. It turns logits into deltas, and decides when to stop."""

    def __init__(
        self,
        request: Request,
        index: int,
        tokenizer: Tokenizer | None,
        caching: bool,
        can_rewind: bool,
    ) -> None:
        params, prompt = request.params, request.chain.tokens
        scores_prompt = index == 0 and params.prompt_logprobs is not None
        self.request = request
        self.index = index
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self.last_token_time = 0.0
        # Nothing predicts a prompt's first token, so it has no logprob.
        self.prompt_logprobs: list[Scores | None] | None = [None] if scores_prompt else None
        self.sequence = Sequence(
            request.chain.copy(len(prompt)),
            logits_from=0 if scores_prompt else len(prompt) - 1,
            tenant=request.options.tenant,
            priority=request.options.priority,
            adapter=request.options.namespace.adapter,
            resume_points=request.resume_points,
            scores_prompt=scores_prompt,
            reads_cache=caching and not (index == 0 and params.skip_reading_prefix_cache),
            writes_cache=caching and not params.skip_writing_prefix_cache,
        )
        self._tier_blocks = 0
        self.sampler = Sampler(request, index, self.token_ids)
        self._prior_tokens = request.prior_tokens[index] if request.prior_tokens else ()
        self._can_rewind = can_rewind
        self._withheld: Delta | None = None
        self._tokenizer = tokenizer if params.detokenize else None
        self._detokenizer = None
        if tokenizer and (params.detokenize or request.reply_format.reasoning):
            self._detokenizer = Detokenizer(tokenizer, prompt, params.skip_special_tokens)
        self._reasoning = reasoning_tracker(request.reply_format)
        self._budget = params.thinking_token_budget
        self._encode = partial(tokenizer.encode, add_special_tokens=False) if tokenizer else None
        self._stops = StopScanner(params.stop_strings, params.include_stop_str_in_output)
        self.stop_reason: int | str | None = None
        self._check_budget()
        may_overrule = request.grammar or self._budget is not None or self._prior_tokens
        self._is_simple = not (request.needs_logits or may_overrule)
        self._has_stops = bool(params.stop or params.stop_token_ids)

    @property
    def is_replaying(self) -> bool:
        """Whether it is generating again what a failed replica had generated."""
        return len(self.token_ids) < len(self._prior_tokens)

    @property
    def room_for_draft(self) -> int:
        """How many tokens may be guessed for its next step."""
        if not self.token_ids or self.is_replaying or self._withheld:
            return 0
        return self.request.max_tokens - len(self.token_ids) - 1

    @property
    def is_at_last_token(self) -> bool:
        return len(self.token_ids) + 1 == self.request.max_tokens

    def reuse_scores(self, rows: abc.Sequence[Scores]) -> None:
        """Take the scores of the prompt's next tokens, so that a hit may reach past them."""
        assert self.prompt_logprobs
        self.prompt_logprobs += rows
        self.sequence.logits_from += len(rows)
        self._update_tier_tokens()

    def expect_from_tiers(self, found: TierLookup) -> None:
        sequence, self._tier_blocks = self.sequence, found.blocks
        self._update_tier_tokens()
        # It forks from a stored prompt, as others may.
        if found.contiguous_blocks > found.blocks and sequence.cached_tokens is None:
            fork = found.contiguous_blocks * sequence.chain.block_size
            sequence.resume_points = {**sequence.resume_points, fork: RetentionPriority.HIGH}

    def advance(
        self, position: int, rows: Row, drawn: abc.Sequence[Drawn], now: float
    ) -> list[Delta]:
        """Take the logits from `position` on, and the tokens that the runner drew, if any.

        If the request fails, the last delta has the error.
        """
        deltas: list[Delta] = []
        tokens, draft = self.sequence.chain.tokens, iter(self.sequence.draft)
        if self._withheld and len(rows):
            tokens.append(self._withheld.token)
            self.finish_reason = self._withheld.finish_reason
            return [self._withheld]
        try:
            for row, logits in enumerate(rows):
                if (following := position + row + 1) < len(tokens):
                    assert self.prompt_logprobs
                    count = self.request.params.prompt_logprobs or 0
                    self.prompt_logprobs.append(self._score(logits, tokens[following], count))
                    continue
                deltas.append(self._generate(logits, drawn[row] if drawn else None, now))
                # The next row was computed from the draft, so it is void if the draft was wrong.
                if self.finish_reason or tokens[-1] != next(draft, None):
                    break
        except GenerationError as error:
            return [*deltas, Delta(self.request.id, self.index, error=error)]
        if self.finish_reason and 1 < len(deltas) < len(rows) and not self._can_rewind:
            # Its state goes back to before the draft. One more step gets the whole answer cached.
            self._withheld, self.finish_reason = deltas.pop(), None
            tokens.pop()
        if deltas and (self.sequence.draft or self._prior_tokens):
            self.sequence.draft = self._prior_draft()
        return deltas

    def takes(self, token: int, is_drawn: bool) -> bool:
        """Whether a row's best token, or the one that the runner drew, is all that it needs.

        In the usual step it is, and then `append` does what `advance` would.
        """
        if not self._is_simple or not self.token_ids or self.sequence.draft or self._withheld:
            return False
        return token >= 0 and (is_drawn or self.sampler.takes_best)

    def append(
        self, token: int, logprobs: Scores | None, now: float, may_end: bool = True
    ) -> Delta:
        latency = now - self.last_token_time if self.token_ids else None
        self.last_token_time = now
        self.sequence.chain.tokens.append(token)
        self.token_ids.append(token)
        # The client's stops cut neither reasoning nor an answer that its grammar holds open.
        text = self._decode_and_check_stop(token, self._has_stops and may_end)
        finish, stop = self.finish_reason, self.stop_reason
        return Delta(self.request.id, self.index, token, text, logprobs, finish, stop, now, latency)

    def _update_tier_tokens(self) -> None:
        size, sequence = self.request.chain.block_size, self.sequence
        sequence.tier_tokens = min(self._tier_blocks, sequence.reusable // size) * size

    def _prior_draft(self) -> list[int]:
        """Generation is deterministic, so the prior tokens are a draft that is always right."""
        done = len(self.token_ids)
        room = self.request.max_tokens - done - 1
        return list(self._prior_tokens[done : done + min(room, MAX_LOGIT_ROWS)])

    def _generate(self, logits: Row, drawn: Drawn | None, now: float) -> Delta:
        params, may_end = self.request.params, self._has_stops and self.sampler.may_end
        token, logprobs = self.sampler.sample(logits, drawn), None
        if params.logprob_token_ids:
            logprobs = self._score(logits, token, 0, params.logprob_token_ids)
        elif params.logprobs is not None:
            logprobs = self._score(logits, token, params.logprobs)
        delta, outputs = self.append(token, logprobs, now, may_end), self.request.options.outputs
        return delta if outputs is None else delta._replace(row=logits[outputs].copy())

    def _decode_and_check_stop(self, token: int, may_stop: bool) -> str:
        """Return the text that the new token completes, and note if the answer ends with it."""
        params = self.request.params
        is_stop = token in (params.stop_token_ids or ())
        is_end = token in self.request.end_tokens
        is_end |= is_stop and may_stop and not self._reasoning.is_reasoning
        if is_end:
            self.finish_reason, self.stop_reason = "stop", token if is_stop else None
        elif len(self.token_ids) == self.request.max_tokens:
            self.finish_reason = "length"
        if self._detokenizer is None:
            return ""

        hidden = is_end and not params.include_stop_str_in_output
        text = "" if hidden else self._detokenizer.add(token)
        if self.finish_reason:
            text += self._detokenizer.flush()
        reasoning, answer = self._reasoning.split(text)
        if text:  # So that no character is cut in two.
            self._check_budget()
        if not may_stop or len(self.token_ids) <= params.min_tokens:
            return self._stops.release() + text if params.detokenize else ""
        if reasoning:  # Harmony may leave an answer for another channel, and no stop spans the two.
            reasoning = self._stops.release() + reasoning
        final = self.finish_reason is not None
        answer, stop = self._stops.scan(answer, final, self.sampler.may_end_without)
        if stop is not None:
            self.finish_reason, self.stop_reason = "stop", stop
        return reasoning + answer if params.detokenize else ""

    def _check_budget(self) -> None:
        """Close the reasoning, if it has used all its tokens."""
        is_spent = self._budget is not None and len(self.token_ids) >= self._budget
        if is_spent and self._reasoning.is_reasoning and self._encode and not self.sampler.forced:
            self.sampler.forced += self._encode(self._reasoning.ending)

    def _score(self, logits: Row, token: int, count: int, chosen: abc.Sequence[int] = ()) -> Scores:
        return {
            other: Logprob(logprob, rank, self._tokenizer.piece(other) if self._tokenizer else None)
            for other, (logprob, rank) in top_logprobs(logits, token, count, chosen).items()
        }


@dataclass(eq=False, slots=True)
class RequestState:
    """A request's progress. Only the engine's thread may touch it, and observers only read it."""

    request: Request
    # The request's lookup once it has ended, less what a fetch has failed to read.
    found: TierLookup = field(default_factory=TierLookup)
    branches: list[Branch] = field(default_factory=list)  # All but the first start after prefill.
    cached_tokens: int = 0
    prefill: Prefill | None = None  # Set at admission, and complete with the first token.
    # Each time is zero until it has happened.
    scheduled_time: float = 0
    first_token_time: float = 0

    @property
    def reads_cache(self) -> bool:
        return self.branches[0].sequence.reads_cache

    def admit(self) -> None:
        first = self.branches[0]
        self.scheduled_time = time.monotonic()
        self.cached_tokens = cached = first.sequence.cached_tokens or 0
        created = len(self.request.chain.tokens) - cached if first.sequence.writes_cache else 0
        self.prefill = Prefill(cached, created, first.prompt_logprobs, self.scheduled_time)
