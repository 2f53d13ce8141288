"""Writing a conversation's turns in Harmony.

gpt-oss's template heads a call otherwise than the model does, has no place for a preamble or a
second call, and quotes results. So it writes only the system's and the developer's messages.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from reprise.text.chat.conversation import SYSTEM_ROLES, Conversation
from reprise.text.chat.roles import Messages, result_as_text
from reprise.text.formats.arguments import to_json
from reprise.text.formats.calls import HARMONY
from reprise.text.formats.harmony import ASSISTANT, CALL, CHANNEL, END, MESSAGE, RETURN, START
from reprise.text.formats.reasoning import ANALYSIS_CHANNEL
from reprise.text.formats.schema import ANYTHING, keyword

_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def write_harmony(
    conversation: Conversation,
    messages: Messages,
    variables: Mapping[str, Any],
    render: Callable[[Messages, dict[str, Any]], str],
) -> str:
    first = replace(conversation, messages=messages).system_messages
    instructions = "\n\n".join(message["content"] for message in messages[:first])
    system = [{"role": "system", "content": instructions}] if instructions else []
    tools = variables["tools"] and list(map(_with_defaults_as_text, variables["tools"]))
    variables = {**variables, "tools": tools, "reasoning_effort": _effort(variables)}
    opening = render([*system, {"role": "user", "content": ""}], variables)
    prompt = opening.rpartition(f"{START}user{MESSAGE}")[0]
    is_finished = not conversation.add_generation_prompt
    prompt += "".join(_turns(messages[first:], is_finished))
    if conversation.continue_final_message:
        return prompt.removesuffix(RETURN).removesuffix(END)
    return prompt if is_finished else prompt + ASSISTANT


def _effort(variables: Mapping[str, Any]) -> str:
    """The model knows low, medium and high, and cannot be told not to reason."""
    is_off = variables.get("enable_thinking") is False
    effort = "none" if is_off else str(variables.get("reasoning_effort") or "medium")
    return _EFFORTS.get(effort, effort)


def _with_defaults_as_text(tool: dict[str, Any]) -> dict[str, Any]:
    """The template takes the default of a choice to be a string, and fails on any other."""

    def adapted(schema: Any) -> Any:
        is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
        if not is_choice or isinstance(schema.get("default", ""), str):
            return schema
        return schema | {"default": to_json(schema["default"])}

    parameters = tool["function"].get("parameters") or {}
    named = {key: adapted(own) for key, own in keyword(parameters, "properties", ANYTHING).items()}
    return tool | {
        "function": tool["function"] | {"parameters": {**parameters, "properties": named}}
    }


def _turns(messages: Messages, is_finished: bool) -> Iterator[str]:
    last = len(messages) - 1 if is_finished else None
    answers = (
        at
        for at, own in enumerate(messages)
        if own["role"] == "assistant" and "tool_calls" not in own and at != last
    )
    answered = max(answers, default=-1)  # The model was trained without the reasoning up to here.
    waiting: Messages = []  # The calls that have no result yet.
    for at, message in enumerate(messages):
        role, text = message["role"], message["content"]
        if role == "assistant":
            if "thinking" in message and at > answered:
                yield f"{ASSISTANT}{ANALYSIS_CHANNEL.opening}{message['thinking']}{END}"
            if waiting := list(message.get("tool_calls", ())):
                yield f"{ASSISTANT}{HARMONY.before_text}{text}{END}" if text else ""
                yield from (ASSISTANT + HARMONY.write([HARMONY.spelled(c)]) + CALL for c in waiting)
            else:
                ending = RETURN if at == last else END
                yield f"{ASSISTANT}{ANALYSIS_CHANNEL.answer_opening}{text}{ending}"
        elif role == "tool" and waiting:
            ids = (call for call in waiting if call["id"] == message.get("tool_call_id"))
            waiting.remove(call := next(ids, waiting[0]))
            author = f"functions.{call['function']['name']}"
            yield f"{START}{author} to=assistant{CHANNEL}commentary{MESSAGE}{text}{END}"
        else:
            text = result_as_text(text) if role == "tool" else text
            yield f"{START}{'developer' if role in SYSTEM_ROLES else 'user'}{MESSAGE}{text}{END}"
