"""Which prefixes to pin, by Anthropic's `cache_control` or OpenAI's `prompt_cache_breakpoint`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from reprise.text.chat.conversation import Conversation
from reprise.validation import parse_duration

_DEFAULT_TTL = "5m"


def ttl_seconds(control: Any, field: str = "cache_control", default: str = _DEFAULT_TTL) -> float:
    ttl = control.get("ttl") if isinstance(control, Mapping) else None
    return parse_duration(field, ttl or default)


def prefixes_by_ttl(conversation: Conversation) -> dict[float, Conversation]:
    """For each time to live, the conversation up to the last breakpoint that asks for it."""
    ends = dict(_breakpoints(conversation))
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


def _breakpoints(conversation: Conversation) -> Iterator[tuple[float, tuple[int, int | None]]]:
    """Each one's time to live, how many messages it covers, and how many parts of the last one."""
    defaults = {
        "cache_control": _DEFAULT_TTL,
        "prompt_cache_breakpoint": conversation.breakpoint_ttl,
    }
    for marked, end in _places(conversation):
        for field, default in defaults.items():
            if isinstance(marked, Mapping) and marked.get(field):
                yield ttl_seconds(marked[field], field, default), end


def _places(conversation: Conversation) -> Iterator[tuple[object, tuple[int, int | None]]]:
    # Templates put the tools in or after the system prompt.
    yield from ((tool, (conversation.system_messages, None)) for tool in conversation.tools)
    for count, message in enumerate(conversation.messages, start=1):
        content = message.get("content")
        for parts, part in enumerate(content if isinstance(content, list) else (), start=1):
            yield part, (count, parts)
        yield message, (count, None)
