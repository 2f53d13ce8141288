"""What OpenAI's completions and chat protocols have in common."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from pydantic import StrictInt

from reprise.engine.delta import Delta
from reprise.engine.request import Request
from reprise.errors import InvalidValue
from reprise.outputs import CompletionOutput, Logprob, RequestOutput
from reprise.sampling_params import SamplingParams
from reprise.server.http.reply import Event, Reply
from reprise.server.protocols.body import AnswerFormat, Body, GenerationBody, Many
from reprise.server.protocols.scores import TokenSpelling
from reprise.server.service import Service


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIBody(GenerationBody):
    n: int = 1
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: int | None = None
    logprob_token_ids: Many[StrictInt] | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    request_id: str | None = None
    response_format: AnswerFormat | None = None

    def check(self, service: Service) -> None:
        super().check(service)
        if self.stream_options.model_fields_set and not self.stream:
            message = "Stream options can only be defined when `stream=True`. Drop stream_options."
            raise InvalidValue(message, "stream_options")

    def sampling_params(
        self, service: Service, max_tokens: int | None, **overrides: Any
    ) -> SamplingParams:
        constraint = self.response_format and self.response_format.params("response_format")
        if self.prompt_logprobs is not None:
            overrides["prompt_logprobs"] = self.prompt_logprobs
        if self.logprob_token_ids and overrides.get("logprobs") is None:
            raise InvalidValue(
                "logprob_token_ids needs logprobs. Set that too.", "logprob_token_ids"
            )
        overrides["logprob_token_ids"] = self.logprob_token_ids
        return super().sampling_params(
            service, max_tokens, n=self.n, structured_outputs=constraint, **overrides
        )


class OpenAIReply(Reply):
    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]
    stream_end = "data: [DONE]\n\n"

    def __init__(self, service: Service, body: OpenAIBody, requests: Sequence[Request]) -> None:
        super().__init__(service.client, requests, body.stream)
        self._body = body
        forced = service.settings.enable_force_include_usage
        self._ends_with_usage = forced or body.stream_options.include_usage
        self._streamed_tokens = 0
        self._spelling = TokenSpelling(service.processor, body.return_tokens_as_token_ids)
        self._head = {
            "id": f"{self.id_prefix}-{body.request_id or uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": service.name_for(requests[0]),
        }

    @abstractmethod
    def chunk_choice(self, delta: Delta, output: CompletionOutput) -> dict[str, Any]:
        """What a delta adds to its choice. `output` holds just that delta."""

    def response(self, choices: Iterator[dict[str, Any]], **more: Any) -> dict[str, Any]:
        tokens = sum(len(o.token_ids) for result in self.outputs.values() for o in result.outputs)
        head = {**self._head, "object": self.response_object}
        return {**head, "choices": choices, "usage": self._usage(tokens), **more}

    def chunk(self, choices: list[dict[str, Any]], **more: Any) -> Event:
        if self._ends_with_usage and self._body.stream_options.continuous_usage_stats:
            more["usage"] = self._usage(self._streamed_tokens)
        return {**self._head, "object": self.chunk_object, "choices": choices, **more}

    def events(self, delta: Delta) -> Iterator[Event]:
        self._streamed_tokens += 1
        output = CompletionOutput(delta.branch, delta.text, [delta.token])
        output.logprobs = [delta.logprobs] if delta.logprobs else None
        output.finish_reason, output.stop_reason = delta.finish_reason, delta.stop_reason
        yield self.chunk([self.chunk_choice(delta, output)])

    def end_events(self) -> Iterator[Event]:
        if self._ends_with_usage:
            yield self.chunk([], usage=self._usage(self._streamed_tokens))

    def if_ids_wanted(self, ids: list[int]) -> list[int] | None:
        return ids if self._body.return_token_ids else None

    def prompt_logprobs(self, result: RequestOutput) -> Iterator[dict[int, Any] | None] | None:
        if self._body.prompt_logprobs is None:
            return None

        def plain(score: Logprob) -> dict[str, Any]:  # Much quicker than `asdict`.
            return {name: getattr(score, name) for name in ("logprob", "rank", "decoded_token")}

        rows = result.prompt_logprobs or ()
        return (row and {token: plain(score) for token, score in row.items()} for row in rows)

    def _usage(self, completion_tokens: int) -> dict[str, Any]:
        results = self.outputs.values()
        prompt_tokens = sum(len(result.prompt_token_ids) for result in results)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {
                "cached_tokens": sum(result.num_cached_tokens for result in results),
                "created_cache_tokens": sum(result.num_cache_creation_tokens for result in results),
            },
        }
