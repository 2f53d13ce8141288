"""/v1/chat/completions"""

from collections.abc import Iterator
from typing import Any

from reprise.engine.delta import Delta
from reprise.engine.request import Request
from reprise.outputs import CompletionOutput, Scores
from reprise.sampling_params import MAX_LOGPROBS
from reprise.server.http.json_io import json_router
from reprise.server.http.reply import Event, Reply
from reprise.server.protocols.body import Many, Object
from reprise.server.protocols.openai import OpenAIBody, OpenAIReply
from reprise.server.protocols.tools import ToolFields
from reprise.server.protocols.turn import Part, Turn
from reprise.server.service import Service, ServiceDep
from reprise.text.chat.conversation import Conversation, effort_variables
from reprise.validation import require_integer

router = json_router()


class ChatFields(ToolFields):
    messages: Many[Object]
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    documents: Many[Object] | None = None
    reasoning_effort: str | None = None

    def conversation(self) -> Conversation:
        variables = effort_variables(self.reasoning_effort) | {"documents": self.documents}
        given = self.add_generation_prompt
        return Conversation(
            self.messages,
            add_generation_prompt=not self.continue_final_message if given is None else given,
            continue_final_message=self.continue_final_message,
            variables=variables | self.chat_template_kwargs,
            **self.tool_options(),
        )


class ChatBody(ChatFields, OpenAIBody):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = True

    refused = OpenAIBody.refused | {
        "functions": ([],),
        "audio": (),
        "modalities": (["text"],),
        "echo": (False,),
        "add_special_tokens": (False,),
    }


@router.post("/v1/chat/completions")
def create_chat_completion(body: ChatBody, service: ServiceDep) -> Reply:
    body.check(service)
    require_integer("top_logprobs", body.top_logprobs, 0, MAX_LOGPROBS)
    if body.max_completion_tokens is not None:
        require_integer("max_completion_tokens", body.max_completion_tokens, 1)
    params = body.sampling_params(
        service,
        body.max_completion_tokens or body.max_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
    )
    request = service.processor.chat(body.conversation(), params, body.request_options(service))
    return ChatReply(service, body, request)


class ChatReply(OpenAIReply):
    _body: ChatBody
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody, request: Request) -> None:
        super().__init__(service, body, [request])
        self._turns = [Turn(request.reply_format) for _ in range(body.n)]

    def accumulate(self, delta: Delta) -> None:
        self._message_delta(delta)

    def full_body(self) -> dict[str, Any]:
        choices = [
            self._choice(output) | {"message": self._message(self._turns[output.index])}
            for output in self.result.outputs
        ]
        scores = self.prompt_logprobs(self.result)
        return self.response(choices, prompt_logprobs=scores, **self._prompt_ids())

    def start_events(self) -> Iterator[Event]:
        for index in range(self._body.n):
            delta = {"role": "assistant", "content": ""}
            choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            yield self.chunk([choice], **self._prompt_ids())

    def chunk_choice(self, delta: Delta, output: CompletionOutput) -> dict[str, Any]:
        message = self._message_delta(delta)  # First, since it may find a tool call.
        return self._choice(output) | {"delta": message}

    def _message_delta(self, delta: Delta) -> dict[str, Any]:
        turn, texts = self._turns[delta.branch], {"reasoning": "", "content": ""}
        calls: dict[int, dict[str, Any]] = {}
        for what, part, text in turn.add(delta):
            if part.kind != "call":
                texts[part.kind] += text
            elif what != "close":
                blank = _call(part) if what == "open" else {"function": {"arguments": ""}}
                call = calls.setdefault(part.index, blank | {"index": len(turn.calls) - 1})
                call["function"]["arguments"] += text
        message = self._reasoning_and_calls(texts["reasoning"], list(calls.values()))
        if texts["content"] or not message:
            message["content"] = texts["content"]
        return message

    def _message(self, turn: Turn) -> dict[str, Any]:
        content = turn.text("content") or (None if turn.calls else "")
        extras = self._reasoning_and_calls(turn.text("reasoning"), list(map(_call, turn.calls)))
        return {"role": "assistant", "content": content, **extras}

    def _reasoning_and_calls(self, reasoning: str, calls: list[dict[str, Any]]) -> dict[str, Any]:
        fields: Object = {"tool_calls": calls} if calls else {}
        if reasoning and self._body.include_reasoning:  # Clients look for it under either name.
            fields = {"reasoning": reasoning, "reasoning_content": reasoning, **fields}
        return fields

    def _prompt_ids(self) -> dict[str, Any]:
        ids = self.result.prompt_token_ids
        return {"prompt_token_ids": ids} if self._body.return_token_ids else {}

    def _choice(self, output: CompletionOutput) -> dict[str, Any]:
        tokens, rows, reason = output.token_ids, output.logprobs, output.finish_reason
        if reason == "stop" and self._turns[output.index].calls:
            reason = "tool_calls"
        choice: dict[str, Any] = {
            "index": output.index,
            "finish_reason": reason,
            "stop_reason": output.stop_reason,
            "logprobs": rows and {"content": list(map(self._token_logprobs, tokens, rows))},
        }
        if self._body.return_token_ids:
            choice["token_ids"] = tokens
        return choice

    def _token_logprobs(self, token: int, scores: Scores) -> dict[str, Any]:
        def entry(token: int) -> dict[str, Any]:
            score = scores[token]
            raw = list(self.token_bytes(token, score.decoded_token))
            return {"token": self.token_name(token, scores), "logprob": score.logprob, "bytes": raw}

        ranked = sorted(scores, key=lambda token: scores[token].rank)
        top = ranked[: self._body.top_logprobs]
        return entry(token) | {"top_logprobs": list(map(entry, top))}


def _call(part: Part) -> dict[str, Any]:
    function = {"name": part.name, "arguments": part.text}
    return {"id": part.call_id, "type": "function", "function": function}
