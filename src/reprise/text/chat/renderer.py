"""Turning a conversation into the prompt that one model's template makes of it."""

import logging
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Any

from reprise.errors import InvalidValue
from reprise.text.chat.capabilities import Abilities, probe
from reprise.text.chat.conversation import Conversation
from reprise.text.chat.normalize import as_reasoning, normalize_message, normalize_tool
from reprise.text.chat.placeholders import Prefaces
from reprise.text.chat.template import to_json
from reprise.text.formats.reply import THINKING, CallFormat, ReplyFormat
from reprise.text.tokenizing.tokenizer import Tokenizer

log = logging.getLogger(__name__)
_NO_THOUGHTS = "<think>\n\n</think>\n\n"
_EMPTY_CHANNEL = "<|channel>thought\n<channel|>"
_TOOL_NOTE = "You can call these functions:\n{definitions}\n\nTo call one, write:\n{example}"
_EXAMPLE = {"name": "the function's name", "arguments": {"an argument's name": "its value"}}


@dataclass(frozen=True)
class ChatRenderer:
    """What the template cannot express is rewritten where it stands, so earlier turns still hit."""

    tokenizer: Tokenizer
    template: str | None = None
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    sort_tools: bool = False

    def render(self, conversation: Conversation) -> tuple[str, ReplyFormat]:
        """The prompt, and the form that a reply to it takes."""
        tools = [normalize_tool(tool, self.sort_tools) for tool in conversation.tools]
        if self.sort_tools:
            tools.sort(key=lambda tool: tool["function"]["name"])
        messages = [plain for given in conversation.messages if (plain := normalize_message(given))]
        messages = self._fit_roles(list(map(self._fit_turn, messages)))
        if tools and messages and not self._able.shows_tools:
            messages = _with_tool_note(messages, tools, self._able.calls)
        variables = {
            **conversation.variables,
            "tools": list(map(self._fit_tool, tools)) if tools and self._able.shows_tools else None,
            "add_generation_prompt": conversation.add_generation_prompt,
        }
        ending = conversation.continue_final_message
        if self._able.moves_text_behind_results:
            self._add_empty_channels(messages, variables)
        prompt = self._prompt(messages, variables, ending)
        if prompt.endswith(_NO_THOUGHTS) and _add_empty_thoughts(messages):
            prompt = self._prompt(messages, variables, ending)
        return prompt, self._reply_form(conversation, tools, prompt)

    def _prompt(
        self, messages: list[dict[str, Any]], variables: dict[str, Any], ending: bool
    ) -> str:
        if not self._able.moves_text_behind_results:
            return self.tokenizer.render_chat(messages, self.template, variables, ending)
        prefaces = Prefaces(self._able.calls)
        hidden = list(map(prefaces.hide, messages))
        return prefaces.restore(
            self.tokenizer.render_chat(hidden, self.template, variables, ending)
        )

    def _add_empty_channels(
        self, messages: list[dict[str, Any]], variables: dict[str, Any]
    ) -> None:
        """With thinking off, each of Gemma's tool loops began with an empty thought."""
        starts = [
            turn
            for last, turn in pairwise(messages)
            if last["role"] == "user" and "tool_calls" in turn and "thinking" not in turn
        ]
        question = [{"role": "user", "content": "?"}]
        asking = variables | {"tools": None, "add_generation_prompt": True}
        if starts and self._prompt(question, asking, False).endswith(_EMPTY_CHANNEL):
            for turn in starts:
                turn["content"] = _EMPTY_CHANNEL + turn["content"]

    def _reply_form(
        self, conversation: Conversation, tools: list[dict[str, Any]], prompt: str
    ) -> ReplyFormat:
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
        return ReplyFormat(
            thinking,
            starts_in_reasoning=thinking is not None and ending.endswith(thinking.opening),
            calls=self._able.calls if functions else None,
            tools=tuple(functions),
            must_call=must_call,
            # A model that was never taught to call may never stop once it is made to.
            parallel_calls=conversation.parallel_calls
            and (self._able.shows_calls or not must_call),
        )

    def _fit_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        if self._able.takes_bare_tools:
            return tool
        bare = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}
        return tool | {"function": bare | tool["function"]}

    def _fit_turn(self, message: dict[str, Any]) -> dict[str, Any]:
        able, calls = self._able, message.get("tool_calls", ())
        if "tool_call_id" in message:
            message["tool_call_id"] = able.calls.call_id(str(message["tool_call_id"]))
        for call in calls:
            call["id"] = able.calls.call_id(call["id"])
        too_many = len(calls) > 1 and able.calls.between is None
        # Mistral's templates would count such a turn as an answer, and refuse the next.
        loses_text = not able.shows_text_with_calls and able.calls.family == "hermes"
        if calls and (not able.shows_calls or too_many or (loses_text and message["content"])):
            parts = message["content"], able.calls.write(message.pop("tool_calls"))
            message["content"] = able.calls.after_text.join(filter(None, parts))
        if (
            message["role"] == "assistant"
            and able.wants_reasoning_as_part
            and "thinking" in message
        ):
            thought = {"type": "thinking", "thinking": message["thinking"]}
            message["content"] = [thought, {"type": "text", "text": message["content"]}]
        elif message["role"] == "assistant" and not (calls or able.takes_empty_answer):
            message["content"] = message["content"] or " "
        return message

    def _fit_roles(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A role that the template lacks becomes the user's. A refused turn joins the last."""
        able, joins_next = self._able, False
        fitted: list[dict[str, Any]] = []
        for message in messages:
            if message["role"] == "developer" and "developer" not in self._source:
                message["role"] = "system"
            last = fitted[-1]["role"] if fitted else None
            joins, joins_next = joins_next, False
            if message["role"] == "system" and last and not able.shows_late_system:
                joins = joins_next = True
                message["role"] = "system" if last == "system" else "user"
            elif message["role"] == "tool" and not able.shows_results:
                joins = joins_next = True
                content = f"<tool_response>\n{message['content']}\n</tool_response>"
                message = {"role": "user", "content": content}
            refused = last in ("user", "tool") and last not in able.takes_user_after
            if (joins and last == message["role"]) or (refused and message["role"] == "user"):
                fitted[-1]["content"] += "\n\n" + message["content"]
            else:
                fitted.append(message)
        return fitted

    @cached_property
    def _source(self) -> str:
        return self.tokenizer.template_source(self.template, with_tools=False)

    @cached_property
    def _able(self) -> Abilities:
        def render(messages: list[dict[str, Any]], tools: list[Any] | None) -> str:
            variables = {"tools": tools, "add_generation_prompt": True}
            return self.tokenizer.render_chat(messages, self.template, variables)

        able = probe(render, self.tool_parser)
        if able.shows_tools and not able.shows_calls and not self.tool_parser:
            log.warning(
                "The chat template writes tool calls in no known format. Only calls in Hermes "
                "format are parsed, unless --tool-call-parser names another."
            )
        return able


def _add_empty_thoughts(messages: list[dict[str, Any]]) -> bool:
    """With thinking off, each answer of a tool loop followed an empty thought. Put those back."""
    loop = takewhile(lambda message: message["role"] != "user", reversed(messages))
    answers = [turn for turn in loop if turn["role"] == "assistant" and "thinking" not in turn]
    for answer in answers:
        answer |= as_reasoning("\n")
    return bool(answers)


def _with_tool_note(
    messages: list[dict[str, Any]], tools: list[dict[str, Any]], calls: CallFormat
) -> list[Any]:
    note = _TOOL_NOTE.format(
        definitions="\n".join(to_json(tool["function"]) for tool in tools),
        example=calls.write([{"id": "123456789", "function": _EXAMPLE}]),
    )
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": note}, *messages]
    return [first | {"content": f"{first['content']}\n\n{note}"}, *rest]
