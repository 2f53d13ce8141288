"""What a gateway and a replica tell each other."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from reprise.cache.layout import Layout
from reprise.engine.input_processor import InputProcessor
from reprise.engine.request import Request, RequestOptions
from reprise.models.generation import GenerationDefaults
from reprise.outputs import RequestOutput
from reprise.sampling_params import SamplingParams
from reprise.text.formats.reply import ReplyFormat


class ReplicaInfo(NamedTuple):
    """A replica's account of itself."""

    name: str
    rank: int  # Passes to its successor.
    place: str
    arithmetic: str
    defaults: GenerationDefaults
    vocab_size: int
    max_model_len: int
    layout: Layout


class RemoteRequest(NamedTuple):
    """A request, tokenized already, with as much of its answers as another replica has given."""

    tokens: Sequence[int]
    prompt: str | None
    params: SamplingParams
    seed: int
    options: RequestOptions
    reply_format: ReplyFormat
    pinned: tuple[tuple[int, float], ...]
    prior_tokens: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, request: Request, so_far: RequestOutput) -> Self:
        prior_tokens = tuple(tuple(output.token_ids) for output in so_far.outputs)
        options = replace(request.options, raw_request=request.own_raw_request)
        asked = request.params, request.seed, options, request.reply_format, request.pinned
        return cls(request.chain.tokens, request.prompt, *asked, prior_tokens)

    def request(self, processor: InputProcessor) -> Request:
        request = processor.request(self.tokens, self.params, self.options, self.reply_format)
        request = request.with_pins(self.pinned)
        return replace(request, prompt=self.prompt, seed=self.seed, prior_tokens=self.prior_tokens)


class HttpError(NamedTuple):
    """An HTTP error, which cannot be pickled as it is."""

    status: int
    message: str
    field: str | None = None
