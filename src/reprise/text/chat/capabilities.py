"""Finding out what a chat template supports, by rendering sample conversations."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from reprise.errors import InvalidValue
from reprise.text.chat.normalize import as_reasoning, tool_call
from reprise.text.formats.reply import CALL_FORMATS, HERMES, PARSER_ALIASES, CallFormat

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
_CALL = tool_call("probe1234", "probe_tool", {"key": "value"})
_SYSTEM, _USER, _ANSWER = (
    {"role": role, "content": f"probe-{role}"} for role in ("system", "user", "assistant")
)
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "tool_call_id": "probe1234", "content": "probe-result"}
_TEXT = "probe-late"
_CONSTANTS = tool_call("probe1234", "probe_tool", {"a": True, "b": False, "c": None})


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The defaults are what any template can do: a user and an assistant who take turns."""

    calls: CallFormat  # From --tool-call-parser, or else the template, or else Hermes.
    supports_tools: bool = False
    supports_bare_tools: bool = False  # Tools with no description or parameters.
    supports_calls: bool = False
    supports_text_with_calls: bool = False
    moves_text_behind_results: bool = False  # Text before a call comes after the call's result.
    supports_results: bool = False
    supports_results_without_calls: bool = False
    supports_calls_without_results: bool = False
    supports_other_roles: bool = False
    supports_system: bool = False
    keeps_system_in_loops: bool = False  # Mistral Nemo's has it only if a user's turn is last.
    supports_late_system: bool = False  # Some refuse it, drop it, or move it to the top.
    allows_user_after: frozenset[str] = frozenset()  # Which of the roles user and tool.
    allows_answer_first: bool = False
    allows_two_answers: bool = False
    allows_no_user: bool = False
    supports_empty_answer: bool = False
    needs_reasoning_as_part: bool = False  # As a content part of type "thinking", like Mistral's.


def probe(render: Render, tool_parser: str | None) -> Capabilities:
    def rendered(*messages: dict[str, Any], tools: list[Any] | None = None) -> str:
        try:
            return render(list(messages), tools)
        except InvalidValue:
            return ""

    def tool_loop(**changes: Any) -> str:
        return rendered(_USER, _CALLING | changes, _RESULT, tools=_TOOLS)

    with_call = tool_loop()
    matches = (known.as_rendered_in(with_call, _CALL) for known in CALL_FORMATS)
    own = next(filter(None, matches), None)
    if own:
        text = tool_loop(tool_calls=[_CONSTANTS])
        words = (w for w in ("True", "False", "None") if text.count(w) > with_call.count(w))
        own = replace(own, syntax=replace(own.syntax, python_constants=frozenset(words)))
    parser = PARSER_ALIASES.get(tool_parser or "", tool_parser)
    asked = (known for known in (own or HERMES, *CALL_FORMATS) if known.parser == parser)
    calls = next(asked, own or HERMES)
    with_text = tool_loop(content=_TEXT)
    late_system = rendered(_SYSTEM, _USER, _ANSWER, _SYSTEM | {"content": _TEXT}, _USER)
    before_user: dict[str, list[Any]] = {"user": [_USER], "tool": [_USER, _CALLING, _RESULT]}
    thought = {"content": [{"type": "thinking", "thinking": _TEXT}, {"type": "text", "text": "a"}]}
    return Capabilities(
        calls=calls,
        supports_tools="probe-description" in rendered(_USER, tools=_TOOLS),
        supports_bare_tools=bool(rendered(_USER, tools=[_TOOLS[0] | {"function": {"name": "f"}}])),
        supports_calls=calls is own,
        supports_text_with_calls=_TEXT in with_text,
        moves_text_behind_results=calls is own
        and _TEXT in with_text.partition(_RESULT["content"])[2],
        supports_results=calls is own and _RESULT["content"] in with_call,
        supports_results_without_calls=_RESULT["content"] in rendered(_USER, _RESULT),
        supports_calls_without_results=bool(rendered(_USER, _CALLING, _USER)),
        supports_other_roles=True,  # It is not known which there are, so the template is asked.
        supports_system=_SYSTEM["content"] in rendered(_SYSTEM, _USER),
        keeps_system_in_loops=_SYSTEM["content"] in rendered(_SYSTEM, _USER, _ANSWER),
        allows_answer_first=bool(rendered(_ANSWER, _USER)),
        allows_two_answers=bool(rendered(_USER, _ANSWER, _ANSWER, _USER)),
        allows_no_user=_SYSTEM["content"] in rendered(_SYSTEM),
        supports_late_system=_TEXT in late_system.partition(_ANSWER["content"])[2],
        allows_user_after=frozenset(r for r, lead in before_user.items() if rendered(*lead, _USER)),
        supports_empty_answer=bool(rendered(_USER, _ANSWER | {"content": ""}, _USER)),
        needs_reasoning_as_part=_TEXT not in rendered(_USER, _ANSWER | as_reasoning(_TEXT))
        and f"[THINK]{_TEXT}" in rendered(_USER, _ANSWER | thought),
    )
