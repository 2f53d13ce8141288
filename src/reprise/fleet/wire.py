"""What a gateway and a replica send each other, apart from block reports."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Self

from reprise.cache.layout import Layout
from reprise.engine.delta import Delta
from reprise.engine.illustrated import Illustrated
from reprise.engine.input_processor import InputProcessor
from reprise.engine.request import Request, RequestOptions
from reprise.models.adapters.reader import Adapter
from reprise.models.generation import GenerationDefaults
from reprise.outputs import RequestOutput
from reprise.pooling.job import PoolerInfo
from reprise.sampling_params import SamplingParams
from reprise.text.formats.reply import ReplyFormat

if TYPE_CHECKING:
    from reprise.models.vision.family import Vision


class ReplicaInfo(NamedTuple):
    name: str
    rank: int  # A replica that replaces it gets the same rank.
    location: str  # For the log.
    arithmetic: str
    defaults: GenerationDefaults
    vocab_size: int
    max_model_len: int
    layout: Layout
    vision: "Vision | None" = None
    adapters: tuple[Adapter, ...] = ()  # Those that it started with, without their weights.
    poolers: tuple[tuple[str, str, PoolerInfo], ...] = ()  # Each with its name and its path.


class RemoteRequest(NamedTuple):
    """The parts of a `Request` from which a replica makes its own."""

    prompt: Illustrated
    params: SamplingParams
    seed: int
    options: RequestOptions
    reply_format: ReplyFormat
    pinned: tuple[tuple[int, float], ...]
    prior_tokens: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, request: Request, so_far: RequestOutput) -> Self:
        prior_tokens = tuple(tuple(output.token_ids) for output in so_far.outputs)
        adapter = request.options.adapter and request.options.adapter.without_weights()
        options = replace(request.options, raw_request=request.own_raw_request, adapter=adapter)
        asked = request.params, request.seed, options, request.reply_format, request.pinned
        return cls(request.tokenized, *asked, prior_tokens)

    def request(self, processor: InputProcessor) -> Request:
        request = processor.request(self.prompt, self.params, self.options, self.reply_format)
        request = request.with_pins(self.pinned)
        return replace(request, seed=self.seed, prior_tokens=self.prior_tokens)


def received(delta: Delta, request_id: str, clock_offset: float) -> Delta:
    """A replica's delta, with the gateway's id for its request and on the gateway's clock.

    A replica makes its own id, since it may be sent a request twice. And each machine has a clock
    of its own, which would otherwise jump when a request moves.
    """
    if prefill := delta.prefill:
        prefill = prefill._replace(scheduled_time=prefill.scheduled_time + clock_offset)
    return delta._replace(request_id=request_id, time=delta.time + clock_offset, prefill=prefill)
