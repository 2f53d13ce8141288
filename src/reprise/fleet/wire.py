"""What a gateway and a replica tell each other."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from reprise.cache.layout import Layout
from reprise.engine.intake import Intake
from reprise.engine.request import Delta, Request, Terms
from reprise.models.generation import GenerationDefaults
from reprise.outputs import Scores
from reprise.sampling_params import SamplingParams
from reprise.text.formats.reply import ReplyFormat


class Card(NamedTuple):
    """A replica's account of itself."""

    name: str
    rank: int  # Passes to its successor.
    place: str
    arithmetic: str
    defaults: GenerationDefaults
    vocab_size: int
    max_model_len: int
    layout: Layout


class Order(NamedTuple):
    """A request, tokenized already, with as much of its answers as another replica has given."""

    tokens: Sequence[int]
    prompt: str | None
    params: SamplingParams
    seed: int
    terms: Terms
    reply_format: ReplyFormat
    pinned: tuple[tuple[int, float], ...]
    drawn: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, request: Request) -> Self:
        result = request.result
        drawn = tuple(tuple(output.token_ids) for output in result.outputs)
        terms = replace(request.terms, origin=request.own_origin)
        asked = request.params, request.seed, terms, request.reply_format, request.pinned
        return cls(request.chain.tokens, result.prompt, *asked, drawn)

    def request(self, intake: Intake) -> Request:
        request = intake.request(self.tokens, self.params, self.terms, self.reply_format)
        request.result.prompt = self.prompt
        return replace(request.pinning(self.pinned), seed=self.seed, drawn=self.drawn)


class Admission(NamedTuple):
    """What is known of a prompt by the time of its first token."""

    cached_tokens: int
    created_tokens: int
    scores: list[Scores | None] | None

    @classmethod
    def of(cls, request: Request) -> Self:
        own = request.result
        return cls(own.num_cached_tokens, own.num_cache_creation_tokens, own.prompt_logprobs)

    def enter(self, request: Request) -> None:
        own = request.result
        own.num_cached_tokens, own.num_cache_creation_tokens, own.prompt_logprobs = self


class Token(NamedTuple):
    branch: int
    token: int
    text: str
    scores: Scores | None
    finish_reason: str | None
    stop_reason: int | str | None

    @classmethod
    def of(cls, delta: Delta) -> Self:
        stop = delta.finish_reason and delta.request.result.outputs[delta.branch].stop_reason
        return cls(delta.branch, delta.token, delta.text, delta.scores, delta.finish_reason, stop)

    def enter(self, request: Request) -> Delta:
        """Fill in the gateway's request as an engine would."""
        result = request.result
        output = result.outputs[self.branch]
        output.token_ids.append(self.token)
        output.text += self.text
        output.finish_reason, output.stop_reason = self.finish_reason, self.stop_reason
        if self.scores:
            output.logprobs = output.logprobs or []
            output.logprobs.append(self.scores)
        result.finished = all(output.finish_reason for output in result.outputs)
        return Delta(request, *self[:5], last=result.finished)


class Refusal(NamedTuple):
    """An HTTP error, which cannot be pickled as it is."""

    status: int
    message: str
    field: str | None = None
