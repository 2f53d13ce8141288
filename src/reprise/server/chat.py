"""/v1/chat/completions"""

from collections.abc import Iterator, Sequence
from typing import Any

from fastapi import APIRouter
from starlette.responses import Response

from reprise.engine.request import Delta
from reprise.outputs import CompletionOutput, Scores
from reprise.sampling_params import MAX_LOGPROBS
from reprise.server.openai import OpenAIBody, OpenAIReply
from reprise.server.service import Served
from reprise.validation import require_integer

router = APIRouter()


class ChatBody(OpenAIBody):
    messages: list[dict[str, Any]]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012


@router.post("/v1/chat/completions")
def create_chat_completion(body: ChatBody, service: Served) -> Response:
    service.require_model(body.model)
    require_integer("top_logprobs", body.top_logprobs, 0, MAX_LOGPROBS)
    params = body.sampling_params(
        service.intake,
        body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        n=body.n,
        logprobs=body.top_logprobs if body.logprobs else None,
        prompt_logprobs=body.prompt_logprobs,
    )
    prompt = service.intake.tokenizer.apply_chat_template(
        body.messages,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        tokenize=False,
    )
    request = service.intake.request(
        prompt,
        params,
        salt=body.cache_salt,
        priority=body.priority,
        add_special_tokens=False,
        truncate=body.truncate_prompt_tokens,
        field="messages",
    )
    return ChatReply(service, body, [request])


class ChatReply(OpenAIReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole(self) -> dict[str, Any]:
        (request,) = self.requests
        choices = [
            self._choice(output, output.token_ids, output.logprobs, ends=True)
            | {"message": {"role": "assistant", "content": output.text}}
            for output in request.result.outputs
        ]
        return self.body_with(
            choices, prompt_logprobs=self.prompt_logprobs(request), **self._prompt_ids()
        )

    def opening(self) -> Iterator[str]:
        for index in range(self.options.n):
            delta = {"role": "assistant", "content": ""}
            choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            yield self.chunk([choice], **self._prompt_ids())

    def choices(self, delta: Delta) -> Iterator[dict[str, Any]]:
        output = delta.request.result.outputs[delta.branch]
        scores, ends = [delta.scores] if delta.scores else None, delta.finish_reason is not None
        yield self._choice(output, [delta.token], scores, ends) | {"delta": {"content": delta.text}}

    def _prompt_ids(self) -> dict[str, Any]:
        ids = self.requests[0].result.prompt_token_ids
        return {"prompt_token_ids": ids} if self.options.return_token_ids else {}

    def _choice(
        self, output: CompletionOutput, tokens: list[int], rows: Sequence[Scores] | None, ends: bool
    ) -> dict[str, Any]:
        choice: dict[str, Any] = {
            "index": output.index,
            "finish_reason": output.finish_reason if ends else None,
            "stop_reason": output.stop_reason if ends else None,
            "logprobs": rows and {"content": list(map(self._scored, tokens, rows))},
        }
        if self.options.return_token_ids:
            choice["token_ids"] = tokens
        return choice

    def _scored(self, token: int, scores: Scores) -> dict[str, Any]:
        def entry(token: int) -> dict[str, Any]:
            score = scores[token]
            raw = list((score.decoded_token or "").encode())
            return {"token": self.token_name(token, scores), "logprob": score.logprob, "bytes": raw}

        ranked = sorted(scores, key=lambda token: scores[token].rank)
        top = ranked[: self.requests[0].params.logprobs]
        return entry(token) | {"top_logprobs": list(map(entry, top))}
