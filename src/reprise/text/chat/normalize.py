"""Messages and tools in the one shape that templates are given, whatever the client sent."""

import json
import re
from collections.abc import Mapping
from typing import Any

from reprise.errors import InvalidValue
from reprise.text.chat.conversation import Message, Tool
from reprise.text.chat.template import Number, Verbatim

# Claude Code starts its system prompt with this line, which differs in every request.
# It must start a line. Asking that after a literal lets the search skip ahead.
_BILLING_LINE = re.compile(r"x(?<![^\n]x)-anthropic-billing-header:.*\n?")
_REASONING_NAMES = ("reasoning_content", "reasoning", "thinking")
_TOOL_NAME = re.compile(r"[\w.:-]{1,128}")
_SERIALIZERS: list[dict[str, Any]] = [
    {"ensure_ascii": ascii_only, "separators": separators}
    for ascii_only in (False, True)
    for separators in ((", ", ": "), (",", ":"))
]


def normalize_message(message: Message) -> dict[str, Any] | None:
    """No nulls, text in one string, and arguments as an object. None if nothing is left."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidValue("Each of messages must be an object with a role.", "messages")
    plain = {key: value for key, value in message.items() if value is not None}
    plain.pop("cache_control", None)
    parts = _listed(plain.get("content", ""))
    if thoughts := [part.get("thinking") for part in parts if _is_thought(part)]:
        plain["reasoning"] = "".join(text for thought in thoughts for text in _texts(thought))
    texts = _texts(
        [part for part in parts if not _is_thought(part)] if thoughts else plain.get("content", "")
    )
    if plain["role"] in ("system", "developer"):
        texts = [kept for text in texts if (kept := _BILLING_LINE.sub("", text)) or not text]
        if not texts:
            return None
    plain["content"] = "\n".join(texts)
    if reasoning := next((plain[name] for name in _REASONING_NAMES if plain.get(name)), None):
        plain |= as_reasoning(reasoning)
    if calls := plain.pop("tool_calls", None):
        plain["tool_calls"] = [_plain_call(call) for call in _listed(calls)]
    return plain


def as_reasoning(text: str) -> dict[str, str]:
    """Under each name that templates look for."""
    return dict.fromkeys(_REASONING_NAMES, text)


def normalize_tool(tool: Tool, sort: bool) -> dict[str, Any]:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not function or not isinstance(name, str) or not _TOOL_NAME.fullmatch(name):
        raise InvalidValue(
            "Each of tools must be a function with a name of 1 to 128 letters, digits, or _.:-",
            "tools",
        )
    if not isinstance(function.get("parameters") or {}, Mapping):
        raise InvalidValue(f"In tools, the parameters of {name} must be a JSON schema.", "tools")
    kept = (key for key in ("name", "description", "parameters") if function.get(key) is not None)
    fields = {key: _sorted(function[key]) if sort else function[key] for key in kept}
    return {"type": "function", "function": fields}


def _is_thought(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "thinking"


def _sorted(value: Any) -> Any:
    return json.loads(json.dumps(value, sort_keys=True))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _texts(content: object) -> list[str]:
    if isinstance(content, str):
        return [content]
    texts = []
    for part in _listed(content):
        text = part.get("text", part.get("refusal")) if isinstance(part, Mapping) else part
        if not isinstance(text, str):
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            raise InvalidValue(
                f"messages holds content of type {kind!r:.50}. Only text is supported.", "messages"
            )
        texts.append(text)
    return texts


def _plain_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InvalidValue("In messages, each of tool_calls must name a function.", "messages")
    arguments = _arguments(function.get("arguments") or {})
    return {
        "id": str(call.get("id") or ""),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _arguments(given: Any) -> Any:
    """A call's arguments, such that a template writes what the model wrote.

    Many clients parse them and serialize them again. Such text gets the template's own spelling,
    which is the one that models use. Any other text, even broken JSON, is the model's and stays.
    """
    if not isinstance(given, str):
        return given
    try:
        value = json.loads(given, parse_float=Number)
        if any(given == json.dumps(value, **options) for options in _SERIALIZERS):
            return value
    except (ValueError, RecursionError):
        value = None
    return Verbatim(value if isinstance(value, dict) else {}, given)
