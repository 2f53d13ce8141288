"""Detecting the protocol of a body that comes from a log, or to /v1/cache/explain."""

from collections.abc import Mapping
from typing import Any

from reprise.errors import InvalidValue
from reprise.server.http.errors import parsed
from reprise.server.protocols.body import objects
from reprise.server.protocols.chat import ChatBody
from reprise.server.protocols.completions import CompletionBody
from reprise.server.protocols.messages import CountBody
from reprise.server.protocols.responses.body import ResponsesBody

AnyBody = ChatBody | CompletionBody | CountBody | ResponsesBody
PROMPT_FIELDS = ("messages", "input", "prompt")

_BY_ROUTE: dict[str, type[AnyBody]] = {
    "/chat/completions": ChatBody,
    "/completions": CompletionBody,
    "/messages": CountBody,
    "/responses": ResponsesBody,
}
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "document", "redacted_thinking")


def parse_body(fields: Mapping[str, Any], url: str = "") -> AnyBody:
    route = url.partition("?")[0]
    if route.endswith("/embeddings"):
        raise InvalidValue("It asks for embeddings, which cannot be replayed.")
    kind = next((kind for end, kind in _BY_ROUTE.items() if route.endswith(end)), None)
    return parsed(kind or _by_shape(fields), fields)


def prompt_scores(body: AnyBody) -> int | None:
    """How many logprobs it wants at each position of its prompt, if it wants the prompt scored."""
    if isinstance(body, ChatBody | CompletionBody) and body.prompt_logprobs is not None:
        return body.prompt_logprobs
    return body.logprobs if isinstance(body, CompletionBody) and body.echo else None


def _by_shape(fields: Mapping[str, Any]) -> type[AnyBody]:
    if fields.get("messages") is not None:
        return CountBody if _is_anthropic(fields) else ChatBody
    if fields.get("input") is not None:
        return ResponsesBody
    if fields.get("prompt") is not None:
        return CompletionBody
    raise InvalidValue("The body needs messages, input or prompt.", "messages")


def _is_anthropic(fields: Mapping[str, Any]) -> bool:
    """If a body has none of these signs, both protocols give the same prompt."""
    messages = objects(fields["messages"])
    blocks = (block for message in messages for block in objects(message.get("content")))
    if any(message.get("role") == "tool" or "tool_calls" in message for message in messages):
        return False
    return bool(
        fields.get("system")
        or fields.get("thinking")
        or any(block.get("type") in _ANTHROPIC_BLOCKS for block in blocks)
    )
