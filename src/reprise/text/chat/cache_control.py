"""Where a conversation's `cache_control` marks stand, and how a prefix is cut from one."""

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
    """For each time to live, the conversation up to the last mark that asks for it."""
    ends = {ttl_seconds(control): (count, parts) for control, count, parts in _marks(conversation)}
    starts = {}
    for seconds, (count, parts) in ends.items():
        messages = list(conversation.messages[:count])
        if parts:
            messages[-1] = {**messages[-1], "content": messages[-1]["content"][:parts]}
        starts[seconds] = replace(conversation, messages=messages)
    return starts


def with_user_text(start: Conversation, text: str) -> Conversation:
    """The conversation, once the user has said this next."""
    messages = list(start.messages)
    if messages and messages[-1].get("role") == "user":
        said = messages[-1].get("content") or []
        messages[-1] = {
            **messages[-1],
            "content": [*(said if isinstance(said, list) else [said]), text],
        }
    else:
        messages.append({"role": "user", "content": text})
    return replace(start, messages=messages, continue_final_message=False)


def _marks(conversation: Conversation) -> Iterator[tuple[Any, int, int | None]]:
    """Each mark, the messages that it covers, and how many of the last one's parts if not all."""
    messages = conversation.messages
    # Templates put the tools in or after the system prompt.
    opening = len(list(takewhile(lambda m: m["role"] in ("system", "developer"), messages)))
    for tool in conversation.tools:
        if control := tool.get("cache_control"):
            yield control, opening, None
    for count, message in enumerate(messages, start=1):
        content = message.get("content")
        for parts, part in enumerate(content if isinstance(content, list) else (), start=1):
            if isinstance(part, Mapping) and part.get("cache_control"):
                yield part["cache_control"], count, parts
        if message.get("cache_control"):
            yield message["cache_control"], count, None
