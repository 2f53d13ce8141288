"""Dropping a conversation's oldest turns, for clients that ask for that in place of an error."""

from dataclasses import replace

from reprise.text.chat.conversation import Conversation


def possible_starts(conversation: Conversation, step_chars: int) -> list[int]:
    """Messages to start from: the first after each step of text, and the last that can be one.

    They stay the same as the conversation grows, so the turns between two cuts hit each other.
    """
    starts, chars, latest = [0], 0, 0
    for number, message in enumerate(conversation.messages):
        if message.get("role") in ("user", "assistant"):  # A result must keep its call.
            latest = number
            if chars >= step_chars:
                starts, chars = [*starts, number], 0
        chars += len(str(message.get("content"))) + len(str(message.get("tool_calls")))
    return sorted({*starts, latest})


def without_turns_before(conversation: Conversation, start: int) -> Conversation:
    """The system prompt stays, and so does the question that a tool loop is working on."""
    messages, kept = conversation.messages, conversation.system_messages
    start = max(kept, start)
    asked = [at for at, own in enumerate(messages[: start + 1]) if own.get("role") == "user"][-1:]
    question = [messages[at] for at in asked if at < start]
    return replace(conversation, messages=[*messages[:kept], *question, *messages[start:]])
