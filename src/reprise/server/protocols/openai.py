"""What OpenAI's completions and chat protocols have in common."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from reprise.engine.delta import Delta
from reprise.engine.request import Request
from reprise.outputs import RequestOutput, Scores
from reprise.sampling_params import SamplingParams
from reprise.server.http.reply import Event, Reply
from reprise.server.protocols.body import AnswerFormat, Body, GenerationBody
from reprise.server.service import Service


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIBody(GenerationBody):
    n: int = 1
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    request_id: str | None = None
    response_format: AnswerFormat | None = None

    def sampling_params(
        self, service: Service, max_tokens: int | None, **own: Any
    ) -> SamplingParams:
        wanted = self.response_format and self.response_format.params("response_format")
        if self.prompt_logprobs is not None:
            own["prompt_logprobs"] = self.prompt_logprobs
        return super().sampling_params(
            service, max_tokens, n=self.n, structured_outputs=wanted, **own
        )


class OpenAIReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    last_words = "data: [DONE]\n\n"

    def __init__(self, service: Service, body: OpenAIBody, requests: Sequence[Request]) -> None:
        super().__init__(service.client, requests, body.stream)
        self.asked = body
        self._forced_usage = service.settings.enable_force_include_usage
        self._streamed_tokens = 0
        self._processor = service.processor
        self._head = {
            "id": f"{self.id_prefix}-{body.request_id or uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": service.names[0],
        }

    @abstractmethod
    def choice(self, delta: Delta) -> dict[str, Any]:
        """What a delta adds to its choice."""

    def body_with(self, choices: list[dict[str, Any]], **more: Any) -> dict[str, Any]:
        tokens = sum(len(o.token_ids) for result in self.outputs.values() for o in result.outputs)
        usage = self._usage(tokens)
        return {
            **self._head,
            "object": self.whole_object,
            "choices": choices,
            "usage": usage,
            **more,
        }

    def chunk(self, choices: list[dict[str, Any]], **more: Any) -> Event:
        if self.asked.stream_options.continuous_usage_stats:
            more["usage"] = self._usage(self._streamed_tokens)
        return {**self._head, "object": self.chunk_object, "choices": choices, **more}

    def events(self, delta: Delta) -> Iterator[Event]:
        self._streamed_tokens += 1
        yield self.chunk([self.choice(delta)])

    def closing(self) -> Iterator[Event]:
        if self.asked.stream_options.include_usage or self._forced_usage:
            yield self.chunk([], usage=self._usage(self._streamed_tokens))

    def token_name(self, token: int, scores: Scores) -> str:
        text = scores[token].decoded_token
        by_id = text is None or self.asked.return_tokens_as_token_ids
        return f"token_id:{token}" if by_id else text or ""

    def token_bytes(self, token: int, text: str | None) -> bytes:
        partial = text and "\ufffd" in text
        return self._processor.tokenizer.piece_bytes(token) if partial else (text or "").encode()

    def prompt_logprobs(self, result: RequestOutput) -> list[dict[int, Any] | None] | None:
        if self.asked.prompt_logprobs is None:
            return None
        return [
            scores
            and {
                token: {"logprob": s.logprob, "rank": s.rank, "decoded_token": s.decoded_token}
                for token, s in scores.items()
            }
            for scores in result.prompt_logprobs or ()
        ]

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
