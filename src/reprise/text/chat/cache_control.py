"""Anthropic's `cache_control` breakpoints: which prefixes of a conversation to pin."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

from reprise.text.chat.conversation import Conversation
from reprise.validation import parse_duration

_DEFAULT_TTL = "5m"


def ttl_seconds(control: Any) -> float:
    ttl = control.get("ttl") if isinstance(control, Mapping) else None
    return parse_duration("cache_control", ttl or _DEFAULT_TTL)


def prefixes_by_ttl(conversation: Conversation) -> dict[float, Conversation]:
    """For each time to live, the conversation up to the last breakpoint that asks for it."""
    ends = {ttl_seconds(control): end for control, end in _breakpoints(conversation)}
    prefixes = {}
    for seconds, (count, parts) in ends.items():
        messages = list(conversation.messages[:count])
        if parts:
            messages[-1] = {**messages[-1], "content": messages[-1]["content"][:parts]}
        prefixes[seconds] = replace(conversation, messages=messages)
    return prefixes


def with_user_text(prefix: Conversation, text: str) -> Conversation:
    """The conversation with this text added to the user's last turn, or as a new turn."""
    messages = list(prefix.messages)
    if messages and messages[-1].get("role") == "user":
        said = messages[-1].get("content") or []
        parts = said if isinstance(said, list) else [said]
        messages[-1] = {**messages[-1], "content": [*parts, text]}
    else:
        messages.append({"role": "user", "content": text})
    return replace(prefix, messages=messages, continue_final_message=False)


def _breakpoints(conversation: Conversation) -> Iterator[tuple[Any, tuple[int, int | None]]]:
    """Each `cache_control`, how many messages it covers, and how many parts of the last one."""
    messages = conversation.messages
    # Templates put the tools in or after the system prompt.
    system = len(list(takewhile(lambda m: m["role"] in ("system", "developer"), messages)))
    for tool in conversation.tools:
        if control := tool.get("cache_control"):
            yield control, (system, None)
    for count, message in enumerate(messages, start=1):
        content = message.get("content")
        for parts, part in enumerate(content if isinstance(content, list) else (), start=1):
            if isinstance(part, Mapping) and part.get("cache_control"):
                yield part["cache_control"], (count, parts)
        if message.get("cache_control"):
            yield message["cache_control"], (count, None)
