"""Detecting the protocol of a body that comes from a log, or to /v1/cache/explain."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from reprise.errors import InvalidValue
from reprise.server.http.errors import describe
from reprise.server.protocols.chat import ChatBody
from reprise.server.protocols.completions import CompletionBody
from reprise.server.protocols.messages import CountBody
from reprise.server.protocols.responses import ResponsesBody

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
        raise InvalidValue("It asks for embeddings, and those have no prefix cache.")
    kind = next((kind for end, kind in _BY_ROUTE.items() if route.endswith(end)), None)
    try:
        return (kind or _by_shape(fields)).model_validate(fields)
    except ValidationError as error:
        raise InvalidValue(*describe(error.errors())) from error


def reads_cache(body: AnyBody) -> bool:
    """A request for its prompt's logprobs has to compute the whole prompt."""
    echoes = isinstance(body, CompletionBody) and body.echo and body.logprobs is not None
    scored = isinstance(body, ChatBody | CompletionBody) and body.prompt_logprobs is not None
    return not (echoes or scored or body.skip_reading_prefix_cache)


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


def objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
