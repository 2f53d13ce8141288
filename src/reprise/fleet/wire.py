"""What a gateway and a replica tell each other."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from reprise.cache.layout import Layout
from reprise.engine.intake import Intake
from reprise.engine.request import Request, Terms
from reprise.models.generation import GenerationDefaults
from reprise.outputs import RequestOutput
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
    prior_tokens: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, request: Request, so_far: RequestOutput) -> Self:
        prior_tokens = tuple(tuple(output.token_ids) for output in so_far.outputs)
        terms = replace(request.terms, origin=request.own_origin)
        asked = request.params, request.seed, terms, request.reply_format, request.pinned
        return cls(request.chain.tokens, request.prompt, *asked, prior_tokens)

    def request(self, intake: Intake) -> Request:
        request = intake.request(self.tokens, self.params, self.terms, self.reply_format)
        request = request.pinning(self.pinned)
        return replace(request, prompt=self.prompt, seed=self.seed, prior_tokens=self.prior_tokens)


class Refusal(NamedTuple):
    """An HTTP error, which cannot be pickled as it is."""

    status: int
    message: str
    field: str | None = None
