"""/v1/messages: Anthropic's protocol."""

import uuid
from collections.abc import Iterator
from typing import Any

from reprise.engine.delta import Delta
from reprise.engine.request import Request
from reprise.errors import InvalidValue
from reprise.notices import left_out
from reprise.server.http.json_io import json_router
from reprise.server.http.reply import Event, Reply
from reprise.server.protocols.blocks import Message
from reprise.server.protocols.body import AnswerFormat, Body, GenerationBody, Many, Object, objects
from reprise.server.protocols.toolbox import Toolbox
from reprise.server.protocols.tools import ToolFields
from reprise.server.protocols.turn import Change, Part, Turn, sealed
from reprise.server.service import Service, ServiceDep
from reprise.text.chat.conversation import Conversation

router = json_router()


class ThinkingOptions(Body):
    type: str
    budget_tokens: int | None = None
    display: str = "summarized"


class OutputOptions(Body):
    effort: str | None = None
    format: AnswerFormat | None = None
    task_budget: Object | None = None


class CountBody(ToolFields, GenerationBody):
    messages: Many[Message]
    system: str | Many[Object] | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions = OutputOptions()
    context_management: Object = {}  # noqa: RUF012

    refused = GenerationBody.refused | {"thread": (), "compaction": ()}
    noticed = *GenerationBody.noticed, "container", "resumption"

    def check(self, service: Service) -> None:
        super().check(service)
        if self.output_config.task_budget:
            left_out("The field", "output_config.task_budget")
        for edit in objects(self.context_management.get("edits")):
            if edit.get("keep") != "all":
                left_out("In context_management, the edit", edit.get("type"))

    def conversation(self) -> Conversation:
        if not self.messages:
            raise InvalidValue("messages is empty. Send at least one message.", "messages")
        messages = [{"role": "system", "content": self.system}] if self.system else []
        toolbox = Toolbox(self.tools)
        messages += [chat for message in self.messages for chat in message.as_chat(toolbox)]
        variables: Object = {}
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        if self.output_config.effort:
            variables["reasoning_effort"] = self.output_config.effort
        prefilled = messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")
        return Conversation(
            messages,
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
            variables=variables | self.chat_template_kwargs,
            **self.tool_options(toolbox),
        )


class MessagesBody(CountBody):
    max_tokens: int
    stop_sequences: Many[str] | None = None
    output_format: AnswerFormat | None = None  # Its older spelling.

    @property
    def answer_limit(self) -> int:
        return self.max_tokens or 1


@router.post("/v1/messages")
def create_message(body: MessagesBody, service: ServiceDep) -> Reply:
    body.check(service)
    answer_format = body.output_config.format or body.output_format
    params = body.sampling_params(
        service,
        body.answer_limit,
        stop=body.stop_sequences,
        thinking_token_budget=body.thinking and body.thinking.budget_tokens,
        structured_outputs=answer_format and answer_format.params("output_config"),
    )
    request = service.processor.chat(body.conversation(), params, body.request_options(service))
    return MessageReply(service, request, body)


@router.post("/v1/messages/count_tokens")
def count_tokens(body: CountBody, service: ServiceDep) -> dict[str, int]:
    body.check(service)
    return {"input_tokens": service.processor.count_tokens(body.conversation())}


class MessageReply(Reply):
    def __init__(self, service: Service, request: Request, body: MessagesBody) -> None:
        super().__init__(service.client, [request], body.stream)
        self._cache_only = body.max_tokens == 0  # One token is still generated, but not sent.
        self._seals_thinking = bool(body.thinking and body.thinking.display == "omitted")
        room = service.processor.max_model_len - len(request.chain.tokens)
        is_cramped = request.max_tokens == room < body.max_tokens
        self._cut_off_reason = "model_context_window_exceeded" if is_cramped else "max_tokens"
        self._turn = Turn(request.reply_format, call_prefix="toolu_")
        self._head = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": service.name_for(request),
        }

    def full_body(self) -> dict[str, Any]:
        content = list(map(self._block, self._turn.parts))
        return {**self._head, "content": content, **self._ending(), "usage": self._usage()}

    def events(self, delta: Delta) -> Iterator[Event]:
        # The message starts with the first token, since only then are the cache counts known.
        if delta.prefill:
            usage = self._usage() | {"output_tokens": int(not self._cache_only)}
            unknown: Object = {"content": [], "stop_reason": None, "stop_sequence": None}
            yield {"type": "message_start", "message": {**self._head, **unknown, "usage": usage}}
        for change in () if self._cache_only else self._turn.add(delta):
            for name, more in self._block_events(change):
                yield {"type": f"content_block_{name}", "index": change.part.index, **more}

    def end_events(self) -> Iterator[Event]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _block_events(self, change: Change) -> Iterator[tuple[str, Object]]:
        what, part, text = change
        is_sealed = part.kind == "reasoning" and self._seals_thinking
        if what == "open":
            yield "start", {"content_block": self._block(part)}
        elif what == "grow" and not is_sealed:
            kind, key = _DELTAS[part.kind]
            yield "delta", {"delta": {"type": kind, key: text}}
        elif what == "close":
            if is_sealed:
                yield (
                    "delta",
                    {"delta": {"type": "signature_delta", "signature": sealed(part.text)}},
                )
            yield "stop", {}

    def _block(self, part: Part) -> Object:
        if part.kind == "content":
            return {"type": "text", "text": part.text}
        if part.kind == "call":
            call = {"id": part.call_id, "name": part.tool.name, "input": part.arguments}
            return {"type": "tool_use", **call}
        if self._seals_thinking:  # The client sends the signature back, and so the turn hits.
            return {
                "type": "thinking",
                "thinking": "",
                "signature": part.text and sealed(part.text),
            }
        return {"type": "thinking", "thinking": part.text, "signature": ""}

    def _ending(self) -> dict[str, str | None]:
        (output,) = self.result.outputs
        if isinstance(output.stop_reason, str) and not self._cache_only:
            return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_reason}
        reason = "tool_use" if self._turn.calls else "end_turn"
        if output.finish_reason == "length" or self._cache_only:
            reason = self._cut_off_reason
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> dict[str, int]:
        result = self.result
        read, written = result.num_cached_tokens, result.num_cache_creation_tokens
        return {
            "input_tokens": len(result.prompt_token_ids) - read - written,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
            "output_tokens": 0 if self._cache_only else len(result.outputs[0].token_ids),
        }


_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
