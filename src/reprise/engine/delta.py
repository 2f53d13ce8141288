"""The engine's output: a delta for each token, and the collector that adds them up."""

from collections.abc import Iterable
from typing import NamedTuple

from reprise.backends.base import Floats
from reprise.engine.request import Request
from reprise.errors import GenerationError
from reprise.outputs import CompletionOutput, RequestMetrics, RequestOutput, Scores


class Prefill(NamedTuple):
    """What is known once a prompt has been computed."""

    cached_tokens: int
    cache_creation_tokens: int
    logprobs: list[Scores | None] | None
    scheduled_time: float


class Delta(NamedTuple):
    """One new token of one of a request's answers, or an error that ends the whole request.

    It refers to nothing that the engine may still change, so it can go to another thread or
    process as it is. Times are those of the engine's `time.monotonic`.
    """

    request_id: str
    branch: int = 0
    token: int = 0
    text: str = ""
    logprobs: Scores | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    time: float = 0
    latency: float | None = None  # Since the branch's previous token, if it has one.
    prefill: Prefill | None = None  # On a request's first delta only.
    error: GenerationError | None = None
    row: Floats | None = None  # The head's outputs, for a request that asks for them.


class OutputCollector:
    """Builds the `RequestOutput` of each of some requests from its deltas."""

    def __init__(self, requests: Iterable[Request]) -> None:
        self.outputs = {
            request.id: RequestOutput(
                request_id=request.id,
                prompt=request.prompt,
                prompt_token_ids=request.chain.tokens.tolist(),
                outputs=[CompletionOutput(index) for index in range(request.params.n)],
                metrics=RequestMetrics(request.arrival_time),
            )
            for request in requests
        }

    def add(self, delta: Delta) -> RequestOutput:
        """Add a token, and return its request's output so far."""
        output = self.outputs[delta.request_id]
        if prefill := delta.prefill:
            output.num_cached_tokens = prefill.cached_tokens
            output.num_cache_creation_tokens = prefill.cache_creation_tokens
            output.prompt_logprobs = prefill.logprobs
            output.metrics.scheduled_ts = prefill.scheduled_time
            output.metrics.first_token_ts = delta.time
        output.metrics.last_token_ts = delta.time
        answer = output.outputs[delta.branch]
        answer.token_ids.append(delta.token)
        answer.text += delta.text
        if delta.logprobs:
            answer.logprobs = answer.logprobs or []
            answer.logprobs.append(delta.logprobs)
            logprob = delta.logprobs[delta.token].logprob
            answer.cumulative_logprob = (answer.cumulative_logprob or 0) + logprob
        if delta.finish_reason:
            answer.finish_reason, answer.stop_reason = delta.finish_reason, delta.stop_reason
            output.finished = all(answer.finish_reason for answer in output.outputs)
        return output
