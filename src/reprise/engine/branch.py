"""One answer in the making: from logits to tokens, text, scores and an end."""

from collections import abc

from reprise.backends.base import Draw
from reprise.config import SpeculativeConfig
from reprise.engine.request import Delta, Request
from reprise.engine.sampling import Row, Sampler, top_logprobs
from reprise.engine.scheduler import MAX_SCORED
from reprise.engine.sequence import Sequence
from reprise.engine.speculation import Drafter
from reprise.errors import GenerationError
from reprise.outputs import Logprob, Scores
from reprise.text.tokenizer import Tokenizer
from reprise.text.tokenizing.detokenizer import Detokenizer
from reprise.text.tokenizing.stops import StopScanner


class Branch:
    def __init__(
        self,
        request: Request,
        index: int,
        tokenizer: Tokenizer | None,
        caching: bool,
        speculation: SpeculativeConfig | None,
    ) -> None:
        params, prompt = request.params, request.chain.tokens
        scores_prompt = index == 0 and params.prompt_logprobs is not None
        self.request = request
        self.output = request.result.outputs[index]
        self.sequence = Sequence(
            request.chain.copy(len(prompt)),
            unscored=0 if scores_prompt else len(prompt) - 1,
            tenant=request.terms.tenant,
            priority=request.terms.priority,
            resume_points=request.resume_points,
            reads_cache=caching and not (index == 0 and params.skip_reading_prefix_cache),
            writes_cache=caching and not params.skip_writing_prefix_cache,
        )
        if index == 0:
            size = request.chain.block_size
            self.sequence.tier_tokens = (
                min(request.found.blocks, self.sequence.reusable // size) * size
            )
        self._sampler = Sampler(request, index)
        self._drawn = request.drawn[index] if request.drawn else ()
        self._drafter = Drafter(speculation) if speculation else None
        self._tokenizer = tokenizer if params.detokenize else None
        self._detokenizer = None
        if self._tokenizer:
            self._detokenizer = Detokenizer(self._tokenizer, prompt, params.skip_special_tokens)
        self._stops = StopScanner(params.stop_strings, params.include_stop_str_in_output)
        self._last_token_at: float | None = None
        if scores_prompt:
            request.result.prompt_logprobs = [None]
        if params.logprobs is not None:
            self.output.logprobs, self.output.cumulative_logprob = [], 0.0

    @property
    def is_resuming(self) -> bool:
        return len(self.output.token_ids) < len(self._drawn)

    @property
    def can_run_ahead(self) -> bool:
        """Whether the step after its next needs nothing from the engine, not even a draft."""
        return not (self._sampler.adjusts or self._drafter or self.is_resuming)

    @property
    def is_at_last_token(self) -> bool:
        return len(self.output.token_ids) + 1 == self.request.max_tokens

    def draw(self, position: int) -> Draw:
        """What a runner is to do with this position's logits."""
        answered = position + 1 - len(self.request.chain.tokens)
        if answered < 0:
            return Draw(shown=True)
        return self._sampler.rule(answered, shown=self.output.logprobs is not None)

    def advance(
        self, position: int, rows: Row, drawn: abc.Sequence[int], now: float
    ) -> list[Delta]:
        """Take in the logits of the positions from `position` on, and what a runner drew.

        If the request fails, the last delta has the error.
        """
        deltas: list[Delta] = []
        try:
            for delta in self._take(position, rows, drawn, now):
                deltas.append(delta)
        except GenerationError as error:
            return [*deltas, Delta(self.request, self.output.index, last=True, error=error)]
        if deltas and not self.output.finish_reason:
            self.sequence.draft = self._draft()
        return deltas

    def _take(
        self, position: int, rows: Row, drawn: abc.Sequence[int], now: float
    ) -> abc.Iterator[Delta]:
        request, tokens = self.request, self.sequence.chain.tokens
        draft = iter(self.sequence.draft)
        for following, logits in enumerate(rows, start=position + 1):
            if following < len(tokens):
                assert request.result.prompt_logprobs is not None
                scores = self._score(logits, tokens[following], request.params.prompt_logprobs or 0)
                request.result.prompt_logprobs.append(scores)
                continue
            yield self._extend(logits, drawn[following - position - 1] if drawn else None, now)
            # The next row took the draft's token for granted.
            if self.output.finish_reason or tokens[-1] != next(draft, None):
                break

    def _draft(self) -> list[int]:
        done = len(self.output.token_ids)
        room = self.request.max_tokens - done - 1
        if self._drafter and not self.is_resuming:
            return self._drafter.propose(self.sequence.chain.tokens, room)
        # By law 1, what was drawn before is a draft that is never wrong.
        return list(self._drawn[done : done + min(room, MAX_SCORED)])

    def _extend(self, logits: Row, drawn: int | None, now: float) -> Delta:
        output = self.output
        token = self._sampler.sample(logits, drawn)
        scores = None
        if output.logprobs is not None:
            scores = self._score(logits, token, self.request.params.logprobs or 0)
            output.logprobs.append(scores)
            output.cumulative_logprob = (output.cumulative_logprob or 0) + scores[token].logprob
        self.sequence.chain.tokens.append(token)
        output.token_ids.append(token)
        text = self._read(token)
        output.text += text
        seconds = self._last_token_at and now - self._last_token_at
        self._last_token_at = now
        return Delta(self.request, output.index, token, text, scores, output.finish_reason, seconds)

    def _read(self, token: int) -> str:
        """The text that the new token releases. Decides whether the answer is over."""
        params, output = self.request.params, self.output
        ends = token in self.request.end_tokens
        if ends:
            output.finish_reason = "stop"
            output.stop_reason = token if token in (params.stop_token_ids or ()) else None
        elif len(output.token_ids) == self.request.max_tokens:
            output.finish_reason = "length"
        if self._detokenizer is None:
            return ""

        hidden = ends and not params.include_stop_str_in_output
        text = "" if hidden else self._detokenizer.add(token)
        if output.finish_reason:
            text += self._detokenizer.flush()
        if len(output.token_ids) <= params.min_tokens:
            return text
        text, stop = self._stops.scan(text, final=output.finish_reason is not None)
        if stop is not None:
            output.finish_reason, output.stop_reason = "stop", stop
        return text

    def _score(self, logits: Row, token: int, count: int) -> Scores:
        return {
            other: Logprob(logprob, rank, self._tokenizer.piece(other) if self._tokenizer else None)
            for other, (logprob, rank) in top_logprobs(logits, token, count).items()
        }
