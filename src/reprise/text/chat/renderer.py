"""Rendering a conversation into a prompt, and working around what the template lacks."""

import logging
import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Any

from reprise.errors import InvalidValue
from reprise.notices import notice
from reprise.text.chat.capabilities import Capabilities, probe
from reprise.text.chat.conversation import Conversation, Tool
from reprise.text.chat.normalize import (
    as_reasoning,
    callable_function,
    normalize_message,
    normalize_tool,
    tool_call,
)
from reprise.text.chat.roles import Messages, adapt_roles
from reprise.text.formats.arguments import to_json
from reprise.text.formats.reply import REASONING_FORMATS, CallFormat, ReasoningFormat, ReplyFormat
from reprise.text.tokenizing.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_STAND_IN = uuid.uuid4().hex  # A function name that no client can know.
_NO_THOUGHTS = "<think>\n\n</think>\n\n"
_EMPTY_CHANNEL = "<|channel>thought\n<channel|>"
_TOOL_NOTE = "You can call these functions:\n{definitions}\n\nTo call one, write:\n{example}"
_EXAMPLE = tool_call("123456789", "the function's name", {"an argument's name": "its value"})


@dataclass(frozen=True)
class ChatRenderer:
    """An unsupported message is rewritten in place, so the prompt before it is still a hit."""

    tokenizer: Tokenizer
    template: str | None = None
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    sort_tools: bool = False

    @cached_property
    def reasoning_format(self) -> ReasoningFormat | None:
        return REASONING_FORMATS.get(self.reasoning_parser or "") or next(
            (known for known in REASONING_FORMATS.values() if known.closing in self._source), None
        )

    def render(self, conversation: Conversation) -> tuple[str, ReplyFormat]:
        """The prompt, and the format of the reply to it."""
        tools = [normalize_tool(tool, self.sort_tools) for tool in conversation.tools]
        if self.sort_tools:
            tools.sort(key=lambda tool: tool["function"]["name"])
        refusals = []
        for own, caps in self._attempts(conversation):
            messages = list(filter(None, map(normalize_message, own.messages)))
            try:
                prompt = self._render(own, messages, tools, caps)
            except InvalidValue as error:
                refusals.append(error)
                continue
            if refusals:
                notice("The chat template has refused a request, so it gets a simpler form of it.")
            return prompt, self._reply_format(conversation, prompt)
        raise refusals[0]

    def _attempts(self, conversation: Conversation) -> Iterator[tuple[Conversation, Capabilities]]:
        """No probe finds all that a template refuses, so each attempt asks less of it."""
        caps = self._caps
        yield conversation, caps
        if "reasoning_effort" in conversation.variables:  # Models know different levels.
            variables = {k: v for k, v in conversation.variables.items() if k != "reasoning_effort"}
            yield (conversation := replace(conversation, variables=variables)), caps
        yield conversation, replace(caps, supports_other_roles=False)
        if conversation.tools:  # It may trip over a schema.
            yield conversation, replace(caps, supports_other_roles=False, supports_tools=False)
        yield conversation, Capabilities(calls=caps.calls, supports_system=caps.supports_system)

    def _render(
        self,
        conversation: Conversation,
        messages: Messages,
        tools: Sequence[Tool],
        caps: Capabilities,
    ) -> str:
        for message in messages:
            if message["role"] == "developer" and "developer" not in self._source:
                message["role"] = "system"
        if tools and messages and not caps.supports_tools:
            messages = _with_tool_note(messages, tools, caps.calls)
        messages = adapt_roles([_adapt_turn(message, caps) for message in messages], caps)
        if caps.needs_reasoning_as_part:
            messages = list(map(_with_reasoning_as_part, messages))
        shown = [_adapt_tool(tool, caps) for tool in tools] if caps.supports_tools else []
        variables = {
            **conversation.variables,
            "tools": shown or None,
            "add_generation_prompt": conversation.add_generation_prompt,
        }
        continuing = conversation.continue_final_message
        if caps.moves_text_behind_results:
            self._add_empty_channels(messages, variables)
        prompt = self._prompt(messages, variables, continuing)
        if prompt.endswith(_NO_THOUGHTS) and _add_empty_thoughts(messages):
            prompt = self._prompt(messages, variables, continuing)
        return prompt

    def _prompt(self, messages: Messages, variables: dict[str, Any], continuing: bool) -> str:
        texts: list[str] = []
        if self._caps.moves_text_behind_results:
            # Text before a call must stay where the model wrote it. The template is given an extra
            # call in its place, and what it renders for that call is then replaced by the text.
            messages = [_text_as_call(message, texts) for message in messages]
        prompt = self.tokenizer.render_chat(messages, self.template, variables, continuing)
        if not texts:
            return prompt
        written = re.escape(self._caps.calls.write([tool_call(_STAND_IN, _STAND_IN, {})]))
        pattern = written.replace(_STAND_IN, rf"{_STAND_IN}(\d+)")
        return re.sub(pattern, lambda found: texts[int(found[1])], prompt)

    def _add_empty_channels(self, messages: Messages, variables: dict[str, Any]) -> None:
        """With thinking off, Gemma saw an empty thought at each tool loop's start. Restore it."""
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

    def _reply_format(self, conversation: Conversation, prompt: str) -> ReplyFormat:
        names, tools = conversation.callable_tools, (*conversation.tools, *conversation.found_tools)
        # Of two with one name, the later counts.
        known = {(f := callable_function(tool, self.sort_tools))["name"]: f for tool in tools}
        functions = [known[name] for name in (sorted(known) if self.sort_tools else known)]
        functions = [f for f in functions if names is None or f["name"] in names]
        functions = [] if conversation.tool_choice == "none" else functions
        must_call = conversation.tool_choice == "required"
        if must_call and not functions:
            raise InvalidValue(
                "tool_choice asks for a function that is not in tools. Define it there.",
                "tool_choice",
            )
        reasoning = self.reasoning_format
        ending = prompt[-100:].rstrip()
        if reasoning and ending.endswith(reasoning.closing):
            reasoning = None
        # A model that was not trained on calls, once forced to call, may go on calling for ever.
        may_not_stop = must_call and not self._caps.supports_calls
        return ReplyFormat(
            reasoning,
            starts_in_reasoning=reasoning is not None and ending.endswith(reasoning.opening),
            calls=self._caps.calls if functions else None,
            tools=tuple(functions),
            must_call=must_call,
            parallel_calls=conversation.parallel_calls and not may_not_stop,
        )

    @cached_property
    def _source(self) -> str:
        return self.tokenizer.template_source(self.template, with_tools=False)

    @cached_property
    def _caps(self) -> Capabilities:
        def render(messages: Messages, tools: list[Any] | None) -> str:
            variables = {"tools": tools, "add_generation_prompt": True}
            return self.tokenizer.render_chat(messages, self.template, variables)

        caps = probe(render, self.tool_parser)
        if caps.supports_tools and not caps.supports_calls and not self.tool_parser:
            log.warning(
                "The chat template writes tool calls in no known format. Only calls in Hermes "
                "format are parsed, unless --tool-call-parser names another."
            )
        return caps


def _adapt_tool(tool: Tool, caps: Capabilities) -> Tool:
    if caps.supports_bare_tools:
        return tool
    bare = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}
    return {**tool, "function": bare | tool["function"]}


def _adapt_turn(message: dict[str, Any], caps: Capabilities) -> dict[str, Any]:
    calls = message.get("tool_calls", ())
    if message["role"] == "tool":
        message["tool_call_id"] = caps.calls.call_id(str(message.get("tool_call_id", "")))
    for call in calls:
        call["id"] = caps.calls.call_id(call["id"])
    too_many = len(calls) > 1 and caps.calls.between is None
    # Mistral's templates would count such a turn as an answer, and refuse the next.
    loses_text = not caps.supports_text_with_calls and caps.calls.parser == "hermes"
    if calls and (not caps.supports_calls or too_many or (loses_text and message["content"])):
        parts = message["content"], caps.calls.write(message.pop("tool_calls"))
        message["content"] = caps.calls.after_text.join(filter(None, parts))
    has_part = caps.needs_reasoning_as_part and "thinking" in message
    if message["role"] == "assistant" and not (calls or has_part or caps.supports_empty_answer):
        message["content"] = message["content"] or " "
    return message


def _with_reasoning_as_part(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] != "assistant" or "thinking" not in message:
        return message
    thought = {"type": "thinking", "thinking": message["thinking"]}
    return message | {"content": [thought, {"type": "text", "text": message["content"]}]}


def _text_as_call(message: dict[str, Any], texts: list[str]) -> dict[str, Any]:
    """Move a calling turn's text to `texts`, leaving a stand-in call that has its index."""
    if not (message["content"] and message.get("tool_calls")):
        return message
    stand_in = tool_call(_STAND_IN, f"{_STAND_IN}{len(texts)}", {})
    texts.append(message["content"])
    return message | {"content": "", "tool_calls": [stand_in, *message["tool_calls"]]}


def _add_empty_thoughts(messages: Messages) -> bool:
    """With thinking off, the model saw an empty thought before each answer. Restore those."""
    loop = takewhile(lambda message: message["role"] != "user", reversed(messages))
    answers = [turn for turn in loop if turn["role"] == "assistant" and "thinking" not in turn]
    for answer in answers:
        answer |= as_reasoning("\n")
    return bool(answers)


def _with_tool_note(messages: Messages, tools: Sequence[Tool], calls: CallFormat) -> Messages:
    definitions = "\n".join(to_json(tool["function"]) for tool in tools)
    note = _TOOL_NOTE.format(definitions=definitions, example=calls.write([_EXAMPLE]))
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": note}, *messages]
    return [first | {"content": f"{first['content']}\n\n{note}"}, *rest]
