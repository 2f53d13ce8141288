"""Finding the requests in a log's record, and their replies."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from reprise.errors import InvalidValue
from reprise.server.bodies import PROMPT_FIELDS
from reprise.server.body import Object

# Where Batch API files and our own log have the body.
_WRAPPERS = ("body", "params", "request")
_SPEAKERS = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"
)


class Exchange(NamedTuple):
    body: Object
    shown: Object  # The body in the log's own words.
    url: str
    replies: list[str]


def exchanges(record: Object, field: str | None) -> Iterator[Exchange]:
    if not field and isinstance(batch := record.get("requests"), list):
        for member in batch:
            yield from exchanges(member if isinstance(member, dict) else {}, None)
        return
    body = _at(record, field) if field else record
    while isinstance(body, dict) and not _is_body(body):
        body = next((_parsed(body[name]) for name in _WRAPPERS if name in body), None)
    if not isinstance(body, dict):
        place = next(_places(record, 4), None)
        advice = f"Try --field {place}." if place else "It needs messages, input or prompt."
        raise InvalidValue(f"No request is {'in ' + field if field else 'there'}. {advice}")
    if "conversations" in body:
        yield from _share_gpt(body)
    else:
        replies = list(_reply_texts(_parsed(record.get("response"))))
        yield Exchange(body, body, str(record.get("url", "")), replies)


def time_of(record: Object) -> float | None:
    """In seconds since 1970, from those, from milliseconds, or from ISO 8601."""
    given = record.get("time", record.get("timestamp"))
    if isinstance(given, int | float) and 1e9 < given < 1e13:
        return given if given < 1e10 else given / 1000
    with suppress(ValueError):
        return datetime.fromisoformat(given).timestamp() if isinstance(given, str) else None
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


def _at(value: Any, path: str) -> Any:
    """A key may have dots of its own."""
    if isinstance(value, list):
        value = {str(index): item for index, item in enumerate(value)}
    if not isinstance(value, dict):
        return None
    if path in value:
        return _parsed(value[path])
    step = next((key for key in value if path.startswith(f"{key}.")), None)
    return None if step is None else _at(_parsed(value[step]), path[len(step) + 1 :])


def _places(record: Object, depth: int) -> Iterator[str]:
    for key, value in record.items() if depth else ():
        if isinstance(inner := _parsed(value), dict):
            deeper = (f"{key}.{rest}" for rest in _places(inner, depth - 1))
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
        role = _SPEAKERS.get(speaker.lower(), speaker.lower())
        if role == "assistant" and number:
            shown = {"system": system, "conversations": turns[:number]}
            yield Exchange({"messages": messages.copy()}, shown, "", [text])
        messages.append({"role": role, "content": text})
    if role != "assistant" or not number:
        yield Exchange({"messages": messages}, record, "", [])


def _reply_texts(response: Any) -> Iterator[str]:
    """The text of each answer in a response of any protocol."""
    if not isinstance(response, dict):
        return
    choices = response.get("choices")
    answers = choices if isinstance(choices, list) else [response]
    yield from filter(None, (_text(answer, 6) for answer in answers))


def _text(value: Any, depth: int) -> str:
    if isinstance(value, list) and depth:
        return "".join(_text(item, depth - 1) for item in value)
    if isinstance(value, dict) and depth and value.get("type") != "reasoning":
        names = (name for name in ("message", "output", "content", "text") if name in value)
        return _text(value.get(next(names, "")), depth - 1)
    return value if isinstance(value, str) else ""
