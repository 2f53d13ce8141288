"""Rewriting an order of roles that a template would refuse, or drop a part of.

Each rule looks only at what came before a message. So a longer history starts as the shorter one
did, and still hits.
"""

from typing import Any

from reprise.text.chat.capabilities import Capabilities
from reprise.text.chat.conversation import SYSTEM_ROLES

Messages = list[dict[str, Any]]
_ROLES = ("system", "user", "assistant", "tool")
_NO_RESULT = "[The call was interrupted, and has no result.]"


def adapt_roles(messages: Messages, caps: Capabilities) -> Messages:
    """It changes the messages that it is given."""
    messages = _with_missing_results(messages, caps)
    messages = _with_supported_roles(messages, caps)
    for message in messages:
        message["role"] = caps.result_role if message["role"] == "tool" else message["role"]
    return _with_system_placed(_with_user_first(messages, caps), caps)


def result_as_text(result: str) -> str:
    return f"<tool_response>\n{result}\n</tool_response>"


def _with_missing_results(messages: Messages, caps: Capabilities) -> Messages:
    filled: Messages = []
    for message in messages:
        calls = filled[-1].get("tool_calls", ()) if filled else ()
        if message["role"] != "tool" and not caps.supports_calls_without_results:
            filled += [
                {"role": "tool", "tool_call_id": c["id"], "content": _NO_RESULT} for c in calls
            ]
        filled.append(message)
    return filled


def _with_supported_roles(messages: Messages, caps: Capabilities) -> Messages:
    """Give unsupported roles to the user, and merge turns that may not follow each other."""
    adapted: Messages = []
    joins_next = False
    for message in messages:
        last = adapted[-1] if adapted else {"role": None}
        role, joins, joins_next = message["role"], joins_next, False
        is_expected = last["role"] == "tool" or "tool_calls" in last
        if role in SYSTEM_ROLES and adapted and not caps.supports_late_system:
            joins = joins_next = True
            message["role"] = last["role"] if last["role"] in SYSTEM_ROLES else "user"
        elif role == "tool" and not (
            caps.supports_results and (is_expected or caps.supports_results_without_calls)
        ):
            joins = joins_next = True
            message = {"role": "user", "content": result_as_text(message["content"])}
        elif role not in _ROLES and not caps.supports_other_roles:
            message["role"] = "system" if role == "developer" else "user"

        if not _must_join(last["role"], message["role"], joins, caps):
            adapted.append(message)
        elif "tool_calls" in message and not caps.supports_text_with_calls:
            adapted += [{"role": "user", "content": ""}, message]  # Joined, it would lose the text.
        else:
            _join(last, message)
    return adapted


def _must_join(last: str | None, role: str, is_rewritten: bool, caps: Capabilities) -> bool:
    if role == "assistant":
        return last == role and not caps.allows_two_answers
    refused = role == "user" and last in ("user", "tool") and last not in caps.allows_user_after
    return refused or (is_rewritten and last == role)


def _join(last: dict[str, Any], message: dict[str, Any]) -> None:
    last["content"] = "\n\n".join(filter(None, (last["content"], message["content"])))
    if "tool_calls" in message:
        last["tool_calls"] = [*last.get("tool_calls", ()), *message["tool_calls"]]


def _with_user_first(messages: Messages, caps: Capabilities) -> Messages:
    """An empty turn stands in for a user who has not spoken."""
    spoken = (at for at, own in enumerate(messages) if own["role"] not in SYSTEM_ROLES)
    at = next(spoken, len(messages))
    if not messages or (at < len(messages) and messages[at]["role"] == "user"):
        return messages
    if at == len(messages):
        is_needed = not caps.allows_no_user
    else:
        # Unlike a greeting, such a turn is the model's own, and it had the empty one before it.
        is_generated = "tool_calls" in messages[at] or "thinking" in messages[at]
        lacks_user = is_generated or all(own["role"] != "user" for own in messages)
        is_needed = not caps.allows_answer_first or (lacks_user and not caps.allows_no_user)
    return (
        [*messages[:at], {"role": "user", "content": ""}, *messages[at:]] if is_needed else messages
    )


def _with_system_placed(messages: Messages, caps: Capabilities) -> Messages:
    """Put a system prompt that the template would lose ahead of a user's words."""
    users = [message for message in messages if message["role"] == "user"]
    if not users or messages[0]["role"] != "system":
        return messages
    if caps.supports_system and (caps.keeps_system_in_loops or messages[-1] is users[-1]):
        return messages
    # A template that moves it had it in the last question, when that was the last turn.
    user = users[-1] if caps.supports_system else users[0]
    user["content"] = f"{messages[0]['content']}\n\n{user['content']}"
    return messages[1:]
