"""Unwrapping a log's records: finding the request bodies in them, and the replies."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from reprise.errors import InvalidValue
from reprise.server.protocols.body import Object, objects
from reprise.server.protocols.detection import PROMPT_FIELDS

# Where Batch API files and our own log have the body.
_WRAPPERS = ("body", "params", "request")
_SHARE_GPT_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"
)


class Exchange(NamedTuple):
    """A request and its replies."""

    body: Object
    logged: Object  # The body as the log has it, which is where findings point.
    url: str
    replies: list[str | list[Object]]  # Text or, where it has calls, messages.


def batch_members(record: Object, field: str | None) -> list[Object]:
    """An Anthropic batch holds many records."""
    batch = None if field else record.get("requests")
    if batch and isinstance(batch, list):
        return [member if isinstance(member, dict) else {} for member in batch]
    return [record]


def exchanges(record: Object, field: str | None) -> Iterator[Exchange]:
    body = _at_path(record, field) if field else record
    while isinstance(body, dict) and "messages" not in body:
        inner = next((_parsed(body[name]) for name in _WRAPPERS if name in body), None)
        if _is_body(body) and not (isinstance(inner, dict) and _is_body(inner)):
            break
        body = inner
    if not (isinstance(body, dict) and _is_body(body)):
        path = next(_body_paths(record, 4), None)
        advice = f"Try --field {path}." if path else "It needs messages, input or prompt."
        raise InvalidValue(f"No request is {'in ' + field if field else 'there'}. {advice}")
    if "conversations" in body:
        yield from _share_gpt(body)
    else:
        replies = list(_replies(_parsed(record.get("response"))))
        yield Exchange(body, body, str(record.get("url", "")), replies)


def time_of(record: Object) -> float | None:
    """In seconds since 1970, from those, from milliseconds, or from ISO 8601."""
    given = record.get("time", record.get("timestamp"))
    if isinstance(given, str):
        with suppress(ValueError, OverflowError):
            given = datetime.fromisoformat(given).timestamp()
    if isinstance(given, int | float) and (1e9 < given < 1e10 or 1e12 < given < 1e13):
        return given if given < 1e10 else given / 1000
    return None


def _is_body(value: Object) -> bool:
    return any(
        isinstance(value.get(name), str | list) for name in (*PROMPT_FIELDS, "conversations")
    )


def _parsed(value: Any) -> Any:
    """Gateways often log a body as a string."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _at_path(value: Any, path: str) -> Any:
    """Follow a dotted path, in which a key may have dots of its own."""
    if isinstance(value, list):
        value = {str(index): item for index, item in enumerate(value)}
    if not isinstance(value, dict):
        return None
    if path in value:
        return _parsed(value[path])
    step = next((key for key in value if path.startswith(f"{key}.")), None)
    return None if step is None else _at_path(_parsed(value[step]), path[len(step) + 1 :])


def _body_paths(record: Object, depth: int) -> Iterator[str]:
    for key, value in record.items() if depth else ():
        if isinstance(inner := _parsed(value), dict):
            deeper = (f"{key}.{rest}" for rest in _body_paths(inner, depth - 1))
            yield from [key] if _is_body(inner) else deeper


def _share_gpt(record: Object) -> Iterator[Exchange]:
    """A request for each answer, and one for a question that has none."""
    turns, system = record["conversations"], record.get("system")
    if not (turns and isinstance(turns, list) and all(isinstance(t, dict) for t in turns)):
        raise InvalidValue("conversations must be a list of turns, each with from and value.")
    messages: list[Object] = [{"role": "system", "content": system}] if system else []
    for number, turn in enumerate(turns):
        speaker, text = turn.get("from", turn.get("role")), turn.get("value", turn.get("content"))
        if not (isinstance(speaker, str) and isinstance(text, str)):
            raise InvalidValue("Each of conversations must have from and value, as text.")
        role = _SHARE_GPT_ROLES.get(speaker.lower(), speaker.lower())
        if role == "assistant" and number:
            logged = {"system": system, "conversations": turns[:number]}
            yield Exchange({"messages": messages.copy()}, logged, "", [text])
        messages.append({"role": role, "content": text})
    if role != "assistant" or not number:
        yield Exchange({"messages": messages}, record, "", [])


def _replies(response: Any) -> Iterator[str | list[Object]]:
    """Each answer in a response of any protocol."""
    if not isinstance(response, dict):
        return
    choices = response.get("choices")
    for answer in objects(choices) if isinstance(choices, list) else [response]:
        message, blocks, items = (answer.get(name) for name in ("message", "content", "output"))
        if isinstance(message, dict) and message.get("tool_calls"):
            yield [message | {"role": "assistant"}]
        elif any(block.get("type") == "tool_use" for block in objects(blocks)):
            yield [{"role": "assistant", "content": blocks}]
        elif any(str(item.get("type")).endswith("_call") for item in objects(items)):
            yield objects(items)
        elif text := _text(answer, 6):
            yield text


def _text(value: Any, depth: int) -> str:
    if isinstance(value, list) and depth:
        return "".join(_text(item, depth - 1) for item in value)
    if isinstance(value, dict) and depth and value.get("type") != "reasoning":
        names = (name for name in ("message", "output", "content", "text") if name in value)
        return _text(value.get(next(names, "")), depth - 1)
    return value if isinstance(value, str) else ""
