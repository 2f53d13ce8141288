"""Turning a conversation into the prompt that one model's template makes of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from reprise.errors import InvalidValue
from reprise.text.formats import CALL_FORMATS, HERMES, THINKING, CallFormat, ReplyForm
from reprise.text.messages import Tool, plain_message, plain_tool
from reprise.text.template import Message, to_json
from reprise.text.tokenizer import Tokenizer

_TOOL_NOTE = """You can call these functions:
{definitions}

To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>"""


@dataclass(frozen=True)
class Conversation:
    """What every chat protocol turns into. Messages and tools have OpenAI's shapes."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: str = "auto"  # Or none, or required.
    callable_tools: Sequence[str] | None = None  # Where not all of them are.
    parallel_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)


def effort_variables(effort: str | None) -> dict[str, Any]:
    """What templates call OpenAI's reasoning effort."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


@dataclass(frozen=True)
class Dialect:
    """Finds out what a template can express by trying it, and makes up for the rest.

    Whatever is made up for is rewritten where it stands, so earlier turns stay cached.
    """

    tokenizer: Tokenizer
    template: str | None = None
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    sort_tools: bool = False

    def render(self, conversation: Conversation) -> tuple[str, ReplyForm]:
        """The prompt, and the form that a reply to it takes."""
        tools = [plain_tool(tool, self.sort_tools) for tool in conversation.tools]
        if self.sort_tools:
            tools.sort(key=lambda tool: tool["function"]["name"])
        messages = [plain for given in conversation.messages if (plain := plain_message(given))]
        messages = self._fit_roles(list(map(self._fit_calls, messages)))
        if tools and messages and not self._shows_tools:
            messages = _with_tool_note(messages, tools)
        prompt = self.tokenizer.render_chat(
            messages,
            self.template,
            {
                **conversation.variables,
                "tools": tools if tools and self._shows_tools else None,
                "add_generation_prompt": conversation.add_generation_prompt,
            },
            conversation.continue_final_message,
        )
        return prompt, self._reply_form(conversation, tools, prompt)

    def _reply_form(
        self, conversation: Conversation, tools: list[dict[str, Any]], prompt: str
    ) -> ReplyForm:
        names = conversation.callable_tools
        functions = [tool["function"] for tool in tools if conversation.tool_choice != "none"]
        functions = [f for f in functions if names is None or f["name"] in names]
        must_call = conversation.tool_choice == "required"
        if must_call and not functions:
            raise InvalidValue(
                "tool_choice asks for a function that is not in tools. Define it there.",
                "tool_choice",
            )
        thinking = THINKING.get(self.reasoning_parser or "") or next(
            (marks for marks in THINKING.values() if marks.closing in self._source), None
        )
        ending = prompt[-100:].rstrip()
        if thinking and ending.endswith(thinking.closing):
            thinking = None
        return ReplyForm(
            thinking,
            thinking_begun=thinking is not None and ending.endswith(thinking.opening),
            calls=self._calls if functions else None,
            tools=tuple(functions),
            must_call=must_call,
            # A model that was never taught to call may never stop once it is made to.
            several_calls=conversation.parallel_calls and (self._shows_calls or not must_call),
        )

    def _fit_calls(self, message: dict[str, Any]) -> dict[str, Any]:
        if "tool_call_id" in message:
            message["tool_call_id"] = self._calls.call_id(str(message["tool_call_id"]))
        for call in message.get("tool_calls", ()):
            call["id"] = self._calls.call_id(call["id"])
        if "tool_calls" in message and not self._shows_calls:
            parts = message["content"], self._calls.write(message.pop("tool_calls"))
            message["content"] = "\n".join(filter(None, parts))
        return message

    def _fit_roles(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A role that the template lacks becomes the user's, and joins the user's turn."""
        fitted: list[dict[str, Any]] = []
        joins_next = False
        for message in messages:
            if message["role"] == "developer" and "developer" not in self._source:
                message["role"] = "system"
            joins, joins_next = joins_next, False
            if message["role"] == "system" and fitted and not self._shows_late_system:
                joins = joins_next = True
                if fitted[-1]["role"] != "system":
                    message["role"] = "user"
            elif message["role"] == "tool" and not self._shows_results:
                joins = joins_next = True
                content = f"<tool_response>\n{message['content']}\n</tool_response>"
                message = {"role": "user", "content": content}
            if joins and fitted and fitted[-1]["role"] == message["role"]:
                fitted[-1]["content"] += "\n\n" + message["content"]
            else:
                fitted.append(message)
        return fitted

    @cached_property
    def _source(self) -> str:
        return self.tokenizer.template_source(self.template, with_tools=False)

    @cached_property
    def _shows_tools(self) -> bool:
        return _PROBE_TOOL["function"]["description"] in self._try([_say("user")], [_PROBE_TOOL])

    @cached_property
    def _own_calls(self) -> CallFormat | None:
        turn = {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]}
        text = self._try([_say("user"), turn, _PROBE_RESULT], [_PROBE_TOOL])
        spelled = (known.as_spelled_in(text, _PROBE_CALL) for known in CALL_FORMATS)
        return next(filter(None, spelled), None)

    @cached_property
    def _calls(self) -> CallFormat:
        own = self._own_calls or HERMES
        chosen = (known for known in (own, *CALL_FORMATS) if known.family == self.tool_parser)
        return next(chosen, own)

    @property
    def _shows_calls(self) -> bool:
        return self._calls is self._own_calls

    @cached_property
    def _shows_results(self) -> bool:
        turn = _say("assistant") | ({"tool_calls": [_PROBE_CALL]} if self._shows_calls else {})
        return _PROBE_RESULT["content"] in self._try([_say("user"), turn, _PROBE_RESULT])

    @cached_property
    def _shows_late_system(self) -> bool:
        """Some templates refuse it, some drop it, and some move it to the top."""
        late = {"role": "system", "content": "probe-late"}
        text = self._try([*map(_say, ("system", "user", "assistant")), late, _say("user")])
        return late["content"] in text.partition(_say("assistant")["content"])[2]

    def _try(self, messages: list[dict[str, Any]], tools: list[Any] | None = None) -> str:
        variables = {"tools": tools, "add_generation_prompt": True}
        try:
            return self.tokenizer.render_chat(messages, self.template, variables)
        except InvalidValue:
            return ""


def _say(role: str) -> dict[str, Any]:
    return {"role": role, "content": f"probe-{role}"}


def _with_tool_note(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[Any]:
    note = _TOOL_NOTE.format(definitions="\n".join(to_json(tool["function"]) for tool in tools))
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": note}, *messages]
    return [first | {"content": f"{first['content']}\n\n{note}"}, *rest]


_PROBE_TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "probe-description",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "A key."}},
            "required": ["key"],
        },
    },
}
_PROBE_CALL = {
    "id": "probe1234",
    "type": "function",
    "function": {"name": "probe_tool", "arguments": {"key": "value"}},
}
_PROBE_RESULT = {"role": "tool", "tool_call_id": "probe1234", "content": "probe-result"}
