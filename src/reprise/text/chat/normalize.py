"""Normalizing messages and tools, so that equal conversations give equal prompts."""

import json
import re
from collections.abc import Mapping
from typing import Any

from reprise.errors import InvalidValue
from reprise.notices import left_out
from reprise.text.chat.conversation import SYSTEM_ROLES, Message, Tool
from reprise.text.chat.pictures import joined
from reprise.text.formats.arguments import VerbatimNumber, VerbatimObject, to_json
from reprise.text.formats.reasoning import THINK_BRACKETS

# Claude Code starts its system prompt with this line, which differs in every request.
# The lookbehind (start of a line) comes after the "x", so that the search can skip to each "x".
_BILLING_LINE = re.compile(r"x(?<![^\n]x)-anthropic-billing-header:.*\n?")
_REASONING_NAMES = ("reasoning_content", "reasoning", "thinking")
_TOOL_NAME = re.compile(r"[\w.:-]{1,160}")
_MEDIA = dict.fromkeys(("image", "screenshot"), "An image") | {
    "audio": "A recording",
    "video": "A video",
    "file": "A file",
    "document": "A document",
}
_SERIALIZERS: list[dict[str, Any]] = [
    {"ensure_ascii": ascii_only, "separators": separators}
    for ascii_only in (False, True)
    for separators in ((", ", ": "), (",", ":"))
]


def normalize_message(message: Message) -> dict[str, Any] | None:
    """Drop nulls, join the text parts, and parse the arguments of calls. None if it is empty."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidValue("Each of messages must be an object with a role.", "messages")
    fields = {key: value for key, value in message.items() if value is not None}
    fields.pop("cache_control", None)
    fields.setdefault("content", fields.get("refusal", ""))
    # OpenAI still accepts the older spelling of a call and its result.
    fields.setdefault("tool_calls", fields.pop("function_call", None))
    fields["role"] = "tool" if fields["role"] == "function" else fields["role"]
    if fields["role"] == "system" and any(map(_is_reasoning, _listed(fields["content"]))):
        fields["content"] = "".join(map(_with_thought_in_place, _listed(fields["content"])))
    parts = _listed(fields.get("content", ""))
    if thoughts := [part.get("thinking") for part in parts if _is_reasoning(part)]:
        fields["reasoning"] = "".join(text for thought in thoughts for text in _texts(thought))
    texts = _texts(
        [part for part in parts if not _is_reasoning(part)]
        if thoughts
        else fields.get("content", "")
    )
    if fields["role"] in SYSTEM_ROLES:
        texts = [kept for text in texts if (kept := _BILLING_LINE.sub("", text)) or not text]
        if not texts:
            return None
    fields["content"] = joined(texts)
    if reasoning := next((fields[name] for name in _REASONING_NAMES if fields.get(name)), None):
        fields |= as_reasoning(reasoning)
    if calls := fields.pop("tool_calls", None):
        fields["tool_calls"] = [_normalize_call(call) for call in _listed(calls)]
    return fields


def as_reasoning(text: str) -> dict[str, str]:
    """The reasoning under every key that some template looks for."""
    return dict.fromkeys(_REASONING_NAMES, text)


def without_reasoning(message: Message) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key not in _REASONING_NAMES}


def tool_call(call_id: object, name: object, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def normalize_tool(tool: Tool, sort: bool) -> dict[str, Any]:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not function or not isinstance(name, str) or not _TOOL_NAME.fullmatch(name):
        raise InvalidValue(
            "Each of tools must be a function with a name of 1 to 160 letters, digits, or _.:-",
            "tools",
        )
    if not isinstance(function.get("parameters") or {}, Mapping):
        raise InvalidValue(f"In tools, the parameters of {name} must be a JSON schema.", "tools")
    kept = (key for key in ("name", "description", "parameters") if function.get(key) is not None)
    fields = {key: _sorted(function[key]) if sort else function[key] for key in kept}
    return {"type": "function", "function": fields}


def callable_function(tool: Tool, sort: bool) -> dict[str, Any]:
    """The function, with what `ReplyFormat.tools` knows of it beyond the prompt."""
    function: dict[str, Any] = normalize_tool(tool, sort)["function"]
    strict = tool["function"].get("strict") is True or "grammar" in tool
    return function | {"strict": strict} | {k: tool[k] for k in ("grammar", "origin") if k in tool}


def _is_reasoning(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "thinking"


def _with_thought_in_place(part: Any) -> str:
    """The system prompt of Mistral's reasoning models shows a thought amid its text."""
    if not _is_reasoning(part):
        return _text(part)
    thought = "".join(_texts(part.get("thinking")))
    return THINK_BRACKETS.opening + thought + THINK_BRACKETS.closing


def _sorted(value: Any) -> Any:
    return json.loads(json.dumps(value, sort_keys=True))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _texts(content: object) -> list[str]:
    return list(map(_text, _listed(content)))


def _text(part: object) -> str:
    """A note stands in for what the model cannot read, so that it ends no conversation."""
    text = part.get("text", part.get("refusal")) if isinstance(part, Mapping) else part
    if isinstance(text, str):
        return text
    kind = part.get("type") if isinstance(part, Mapping) else None
    if not isinstance(kind, str) or kind in ("text", "input_text", "output_text"):
        raise InvalidValue(
            "In messages, content must be text, or parts that each have a type and their text.",
            "messages",
        )
    left_out("Content of type", kind)
    noun = next((noun for word, noun in _MEDIA.items() if word in kind), "An attachment")
    return f"[{noun} was here. It is left out, since you cannot read it.]"


def _normalize_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InvalidValue("In messages, each of tool_calls must name a function.", "messages")
    arguments = _arguments(function.get("arguments") or {})
    return tool_call(str(call.get("id") or ""), function["name"], arguments)


def _arguments(given: Any) -> Any:
    """Parse a call's arguments so that the template writes what the model wrote, and it hits.

    Many clients parse the JSON and serialize it again. Such text is left to the template to format,
    since models write as their templates do. Any other text, even broken JSON, is kept verbatim.
    The result is always a mapping, since that is what templates expect.
    """
    if isinstance(given, Mapping):
        return given
    given = given if isinstance(given, str) else to_json(given)
    try:
        value = json.loads(given, parse_float=VerbatimNumber)
        if isinstance(value, dict) and any(
            given == json.dumps(value, **options) for options in _SERIALIZERS
        ):
            return value
    except (ValueError, RecursionError):
        value = None
    return VerbatimObject(value if isinstance(value, dict) else {}, given)
