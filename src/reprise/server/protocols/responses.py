"""/v1/responses, without stored state."""

import time
import uuid
from collections.abc import Iterator
from itertools import count
from typing import Any

from reprise.engine.delta import Delta
from reprise.engine.request import Request
from reprise.errors import InvalidValue
from reprise.server.http.json_io import json_router
from reprise.server.http.reply import Event, Reply
from reprise.server.protocols.body import AnswerFormat, Body, GenerationBody, Many, Object
from reprise.server.protocols.tools import ToolFields, functions
from reprise.server.protocols.turn import Change, Part, Turn
from reprise.server.service import Service, ServiceDep
from reprise.text.chat.conversation import Conversation, effort_variables
from reprise.validation import require_integer

router = json_router()


class Item(Body):
    type: str = "message"
    role: str | None = None
    content: str | Many[Object] = ""
    summary: Many[Object] = []  # noqa: RUF012
    call_id: str = ""
    name: str | None = None
    arguments: str = ""
    output: str | Many[Object] = ""

    def as_chat(self) -> Object:
        if self.type == "message":
            return {"role": self.role, "content": self.content}
        if self.type == "function_call":
            call = {"id": self.call_id, "name": self.name, "arguments": self.arguments}
            return {"role": "assistant", "tool_calls": [call]}
        if self.type == "function_call_output":
            return {"role": "tool", "tool_call_id": self.call_id, "content": self.output}
        if self.type == "reasoning":
            content = self.content if isinstance(self.content, list) else []
            texts = (str(part.get("text", "")) for part in content or self.summary)
            return {"role": "assistant", "reasoning": "".join(texts)}
        raise InvalidValue(
            f"input holds an item of type {self.type!r:.50}. Send messages, reasoning, function "
            "calls and their outputs, each in full.",
            "input",
        )


class TextOptions(Body):
    format: AnswerFormat | None = None


class ReasoningOptions(Body):
    effort: str | None = None


class ResponsesBody(ToolFields, GenerationBody):
    input: str | Many[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    metadata: Object | None = None
    include: Many[str] = []  # noqa: RUF012

    refused = GenerationBody.refused | {
        "background": (False,),
        "prompt": (),
        "top_logprobs": (0,),
    }

    def conversation(self) -> Conversation:
        for name in ("previous_response_id", "conversation"):
            if (self.model_extra or {}).get(name):
                raise InvalidValue(
                    f"{name} is not supported, since no response is stored. Send the whole "
                    "history as input: it is cached.",
                    name,
                )
        messages: list[Object] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        given = self.input
        for item in [Item(role="user", content=given)] if isinstance(given, str) else given:
            _append(messages, item.as_chat())
        variables = effort_variables(self.reasoning.effort) | self.chat_template_kwargs
        return Conversation(messages, variables=variables, **self.tool_options())


def _append(messages: list[Object], message: Object) -> None:
    """Merge an assistant's reasoning, text and calls, which are separate items, into one turn."""
    last = messages[-1] if messages else {}
    if not last.get("role") == message["role"] == "assistant" or "reasoning" in message:
        messages.append(message)
    elif "tool_calls" in message:
        last.setdefault("tool_calls", []).extend(message["tool_calls"])
    elif "content" not in last:
        last["content"] = message["content"]
    else:
        messages.append(message)


@router.post("/v1/responses")
def create_response(body: ResponsesBody, service: ServiceDep) -> Reply:
    body.check(service)
    if "message.output_text.logprobs" in body.include:
        raise InvalidValue(
            "include cannot have logprobs. Use chat completions for them.", "include"
        )
    if body.max_output_tokens is not None:
        require_integer("max_output_tokens", body.max_output_tokens, 1)
    constraint = body.text.format and body.text.format.params("text")
    params = body.sampling_params(service, body.max_output_tokens, structured_outputs=constraint)
    try:
        request = service.processor.chat(body.conversation(), params, body.request_options(service))
    except InvalidValue as error:
        if error.field != "messages":
            raise
        raise InvalidValue(str(error).replace("messages", "input", 1), "input") from error
    return ResponseReply(service, body, request)


class ResponseReply(Reply):
    def __init__(self, service: Service, body: ResponsesBody, request: Request) -> None:
        super().__init__(service.client, [request], body.stream)
        self._turn = Turn(request.reply_format)
        self._namespaces = {
            tool["function"].get("name"): tool.get("namespace") for tool in functions(body.tools)
        }
        self._numbers = count()
        self._id = uuid.uuid4().hex
        echoed = "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "tools"
        choice = body.model_dump(include={"tool_choice"}, exclude_unset=True)
        self._head = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": service.names[0],
            "store": False,
            "text": body.text.model_dump(by_alias=True, exclude_unset=True),
            "temperature": request.params.temperature,
            "top_p": request.params.top_p,
            "tool_choice": choice.get("tool_choice", "auto"),
            **{name: getattr(body, name) for name in echoed},
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def full_body(self) -> dict[str, Any]:
        result = self.result
        prompt, answer = len(result.prompt_token_ids), len(result.outputs[0].token_ids)
        cut_off, parts = result.outputs[0].finish_reason == "length", self._turn.parts
        status = "incomplete" if cut_off else "completed"
        return self._head | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "output": [self._item(p, status if p is parts[-1] else "completed") for p in parts],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {
                    "cached_tokens": result.num_cached_tokens,
                    "cache_write_tokens": result.num_cache_creation_tokens,
                },
                "output_tokens": answer,
                "output_tokens_details": {"reasoning_tokens": self._turn.reasoning_tokens},
                "total_tokens": prompt + answer,
            },
        }

    def start_events(self) -> Iterator[Event]:
        yield self._event("created", response=self._head)
        yield self._event("in_progress", response=self._head)

    def events(self, delta: Delta) -> Iterator[Event]:
        for change in self._turn.add(delta):
            yield from self._part_events(change, cut_off=delta.finish_reason == "length")

    def end_events(self) -> Iterator[Event]:
        response = self.full_body()
        yield self._event(response["status"], response=response)

    def error_event(self, error: dict[str, Any]) -> Event:
        code = "server_error" if error["error"]["code"] == 500 else "invalid_prompt"
        failed = {"status": "failed", "error": {"code": code, "message": error["error"]["message"]}}
        return self._event("failed", response=self._head | failed)

    def _part_events(self, change: Change, cut_off: bool) -> Iterator[Event]:
        what, part, text = change
        name, key = _EVENT_NAMES[part.kind]
        item = {"output_index": part.index}
        place: Object = item | {"item_id": self._item_id(part)}
        if part.kind != "call":
            place["content_index"] = 0
        scores: Object = {"logprobs": []} if part.kind == "content" else {}
        if what == "open":
            yield self._event("output_item.added", item=self._item(part, "in_progress"), **item)
            if part.kind != "call":
                yield self._event("content_part.added", part=_content(part), **place)
        elif what == "grow":
            yield self._event(f"{name}.delta", delta=text, **place, **scores)
        else:
            yield self._event(f"{name}.done", **{key: part.text}, **place, **scores)
            if part.kind != "call":
                yield self._event("content_part.done", part=_content(part), **place)
            status = "incomplete" if cut_off else "completed"
            yield self._event("output_item.done", item=self._item(part, status), **item)

    def _item(self, part: Part, status: str) -> Object:
        item = {"id": self._item_id(part), "status": status}
        if part.kind == "call":
            call = {"call_id": part.call_id, "name": part.name, "arguments": part.text}
            if namespace := self._namespaces.get(part.name):
                call["namespace"] = namespace
            return {**item, "type": "function_call", **call}
        content = [] if status == "in_progress" else [_content(part)]
        if part.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _item_id(self, part: Part) -> str:
        prefix = {"content": "msg", "reasoning": "rs", "call": "fc"}[part.kind]
        return f"{prefix}_{self._id}{part.index}"

    def _event(self, name: str, /, **fields: Any) -> Event:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


_EVENT_NAMES = {
    "content": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "call": ("function_call_arguments", "arguments"),
}


def _content(part: Part) -> Object:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}
