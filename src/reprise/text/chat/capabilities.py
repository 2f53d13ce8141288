"""Finding out what a chat template can express, by trying it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from reprise.errors import InvalidValue
from reprise.text.chat.normalize import as_reasoning
from reprise.text.formats.reply import CALL_FORMATS, FAMILY_ALIASES, HERMES, CallFormat

Render = Callable[[list[dict[str, Any]], list[Any] | None], str]

_FUNCTION = {
    "name": "probe_tool",
    "description": "probe-description",
    "parameters": {
        "type": "object",
        "properties": {"key": {"type": "string", "description": "A key."}},
        "required": ["key"],
    },
}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL = {
    "id": "probe1234",
    "type": "function",
    "function": {"name": "probe_tool", "arguments": {"key": "value"}},
}
_SYSTEM, _USER, _ANSWER = (
    {"role": role, "content": f"probe-{role}"} for role in ("system", "user", "assistant")
)
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "tool_call_id": "probe1234", "content": "probe-result"}
_LATE = "probe-late"
_CONSTANTS = {"name": "probe_tool", "arguments": {"a": True, "b": False, "c": None}}


@dataclass(frozen=True, kw_only=True)
class Abilities:
    calls: CallFormat  # The template's own, unless another is asked for or it has none.
    shows_tools: bool
    takes_bare_tools: bool  # With no description or parameters.
    shows_calls: bool
    shows_text_with_calls: bool
    moves_text_behind_results: bool
    shows_results: bool
    shows_late_system: bool  # Some refuse it, some drop it, and some move it to the top.
    takes_user_after: frozenset[str]
    takes_empty_answer: bool
    wants_reasoning_as_part: bool


def probe(render: Render, tool_parser: str | None) -> Abilities:
    def rendered(*messages: dict[str, Any], tools: list[Any] | None = None) -> str:
        try:
            return render(list(messages), tools)
        except InvalidValue:
            return ""

    with_call = rendered(_USER, _CALLING, _RESULT, tools=_TOOLS)
    own = next(
        filter(None, (known.as_spelled_in(with_call, _CALL) for known in CALL_FORMATS)), None
    )
    if own:
        text = rendered(
            _USER,
            _CALLING | {"tool_calls": [_CALL | {"function": _CONSTANTS}]},
            _RESULT,
            tools=_TOOLS,
        )
        words = (w for w in ("True", "False", "None") if text.count(w) > with_call.count(w))
        own = replace(own, notation=replace(own.notation, python_words=frozenset(words)))
    family = FAMILY_ALIASES.get(tool_parser or "", tool_parser)
    asked = (known for known in (own or HERMES, *CALL_FORMATS) if known.family == family)
    calls = next(asked, own or HERMES)
    with_text = rendered(_USER, _CALLING | {"content": _LATE}, _RESULT, tools=_TOOLS)
    late_system = rendered(_SYSTEM, _USER, _ANSWER, _SYSTEM | {"content": _LATE}, _USER)
    before_user: dict[str, list[Any]] = {"user": [_USER], "tool": [_USER, _CALLING, _RESULT]}
    thought = {"content": [{"type": "thinking", "thinking": _LATE}, {"type": "text", "text": "a"}]}
    return Abilities(
        calls=calls,
        shows_tools="probe-description" in rendered(_USER, tools=_TOOLS),
        takes_bare_tools=bool(rendered(_USER, tools=[_TOOLS[0] | {"function": {"name": "f"}}])),
        shows_calls=calls is own,
        shows_text_with_calls=_LATE in with_text,
        moves_text_behind_results=calls is own
        and _LATE in with_text.partition(_RESULT["content"])[2],
        shows_results=calls is own and _RESULT["content"] in with_call,
        shows_late_system=_LATE in late_system.partition(_ANSWER["content"])[2],
        takes_user_after=frozenset(r for r, lead in before_user.items() if rendered(*lead, _USER)),
        takes_empty_answer=bool(rendered(_USER, _ANSWER | {"content": ""}, _USER)),
        wants_reasoning_as_part=_LATE not in rendered(_USER, _ANSWER | as_reasoning(_LATE))
        and f"[THINK]{_LATE}" in rendered(_USER, _ANSWER | thought),
    )
