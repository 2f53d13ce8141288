"""/v1/messages: Anthropic's protocol."""

import json
import uuid
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

from reprise.engine.delta import Delta
from reprise.engine.request import Request
from reprise.errors import InvalidValue
from reprise.server.http.json_io import json_router
from reprise.server.http.reply import Event, Reply
from reprise.server.protocols.body import AnswerFormat, Body, GenerationBody, Many, Object
from reprise.server.protocols.tools import ToolFields
from reprise.server.protocols.turn import Part, Turn
from reprise.server.service import Service, ServiceDep
from reprise.text.chat.conversation import Conversation

router = json_router()


class Block(Body):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str | None = None
    input: Object = {}  # noqa: RUF012
    tool_use_id: str = ""
    content: str | Many[Object] = ""
    cache_control: Object | None = None
    source: Object | str = ""


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Block]

    def as_chat(self) -> list[Object]:
        """Each tool result becomes a message of its own, ahead of the rest."""
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content}]
        texts, reasoning, calls, results = [], "", [], []
        control = None
        for block in self.content:
            if block.type == "text":
                texts.append({"text": block.text, "cache_control": block.cache_control})
            elif block.type == "document":
                texts.append(_as_text({"type": "document", "source": block.source}))
            elif block.type in ("thinking", "redacted_thinking"):
                reasoning += block.thinking
            elif block.type == "tool_use":
                calls.append({"id": block.id, "name": block.name, "arguments": block.input})
                control = block.cache_control or control
            elif block.type == "tool_result":
                given = block.content
                content = given if isinstance(given, str) else list(map(_as_text, given))
                result = {"tool_call_id": block.tool_use_id, "content": content}
                results.append({"role": "tool", "cache_control": block.cache_control, **result})
            else:
                raise InvalidValue(
                    f"messages holds a block of type {block.type!r:.50}. Only text, thinking and "
                    "tools are supported.",
                    "messages",
                )
        rest = {
            "content": texts,
            "reasoning": reasoning or None,
            "tool_calls": calls,
            "cache_control": control,
        }
        return results if results and not texts else [*results, {"role": self.role, **rest}]


def _as_text(block: Object) -> Object:
    """A text part, if the block holds only text. Other blocks are refused later."""
    kind, source = block.get("type"), block.get("source")
    if kind == "document" and isinstance(source, dict) and source.get("type") == "text":
        return {"text": source.get("data")}
    return {"text": block.get("tool_name")} if kind == "tool_reference" else block


class ThinkingOptions(Body):
    type: str


class OutputOptions(Body):
    format: AnswerFormat | None = None


class CountBody(ToolFields, GenerationBody):
    messages: Many[Message]
    system: str | Many[Object] | None = None
    thinking: ThinkingOptions | None = None

    def conversation(self) -> Conversation:
        if not self.messages:
            raise InvalidValue("messages is empty. Send at least one message.", "messages")
        messages = [{"role": "system", "content": self.system}] if self.system else []
        messages += [chat for message in self.messages for chat in message.as_chat()]
        variables = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        prefilled = self.messages[-1].role == "assistant"
        return Conversation(
            messages,
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
            variables=variables | self.chat_template_kwargs,
            **self.tool_options(),
        )


class MessagesBody(CountBody):
    max_tokens: int
    stop_sequences: Many[str] | None = None
    output_config: OutputOptions = OutputOptions()
    output_format: AnswerFormat | None = None  # Its older spelling.


@router.post("/v1/messages")
def create_message(body: MessagesBody, service: ServiceDep) -> Reply:
    body.check(service)
    answer_format = body.output_config.format or body.output_format
    params = body.sampling_params(
        service,
        body.max_tokens or 1,
        stop=body.stop_sequences,
        structured_outputs=answer_format and answer_format.params("output_config"),
    )
    request = service.processor.chat(body.conversation(), params, body.request_options(service))
    return MessageReply(service, request, body)


@router.post("/v1/messages/count_tokens")
def count_tokens(body: CountBody, service: ServiceDep) -> dict[str, int]:
    body.check(service)
    prompt, _ = service.processor.render(body.conversation())
    tokens = service.processor.tokenizer.encode(prompt, add_special_tokens=False)
    return {"input_tokens": len(tokens)}


class MessageReply(Reply):
    def __init__(self, service: Service, request: Request, body: MessagesBody) -> None:
        super().__init__(service.client, [request], body.stream)
        self._cache_only = body.max_tokens == 0  # One token is still generated, but not sent.
        self._turn = Turn(request.reply_format, call_prefix="toolu_")
        self._head = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": service.names[0],
        }

    def full_body(self) -> dict[str, Any]:
        content = list(map(_block, self._turn.parts))
        return {**self._head, "content": content, **self._ending(), "usage": self._usage()}

    def events(self, delta: Delta) -> Iterator[Event]:
        # The message starts with the first token, since only then are the cache counts known.
        if delta.prefill:
            usage = self._usage() | {"output_tokens": int(not self._cache_only)}
            unknown: Object = {"content": [], "stop_reason": None, "stop_sequence": None}
            yield {"type": "message_start", "message": {**self._head, **unknown, "usage": usage}}
        for what, part, text in () if self._cache_only else self._turn.add(delta):
            if what == "open":
                name, more = "start", {"content_block": _block(part)}
            elif what == "grow":
                kind, key = _DELTAS[part.kind]
                name, more = "delta", {"delta": {"type": kind, key: text}}
            else:
                name, more = "stop", {}
            yield {"type": f"content_block_{name}", "index": part.index, **more}

    def end_events(self) -> Iterator[Event]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _ending(self) -> dict[str, str | None]:
        (output,) = self.result.outputs
        if isinstance(output.stop_reason, str) and not self._cache_only:
            return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_reason}
        reason = "tool_use" if self._turn.calls else "end_turn"
        cut_off = output.finish_reason == "length" or self._cache_only
        return {"stop_reason": "max_tokens" if cut_off else reason, "stop_sequence": None}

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


def _block(part: Part) -> Object:
    if part.kind == "content":
        return {"type": "text", "text": part.text}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": ""}
    arguments = None
    with suppress(ValueError, RecursionError):  # They may have been cut off.
        arguments = json.loads(part.text)
    given = arguments if isinstance(arguments, dict) else {}
    return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": given}
