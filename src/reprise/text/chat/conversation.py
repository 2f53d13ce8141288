"""The conversation that every chat protocol is converted to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from itertools import takewhile
from typing import Any

from reprise.pictures.picture import Picture

Message = Mapping[str, Any]
SYSTEM_ROLES = ("system", "developer")
Tool = Mapping[str, Any]


@dataclass(frozen=True)
class Conversation:
    """Messages and tools have OpenAI's shapes."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: str = "auto"  # Or none, or required.
    callable_tools: Sequence[str] | None = None  # The names that may be called. None means all.
    parallel_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)  # For the template.
    found_tools: Sequence[Tool] = ()  # Callable too, but described by a message and not up front.
    may_drop_turns: bool = False  # If it is too long.
    breakpoint_ttl: str = "30m"  # For OpenAI's breakpoints that state none.
    day: date | None = None  # For a template that shows the date, if it is not to choose one.
    pictures: Mapping[str, Picture] = field(default_factory=dict)  # By their marks in the messages.

    @property
    def system_messages(self) -> int:
        """How many it starts with."""
        roles = (message.get("role") for message in self.messages)
        return len(list(takewhile(SYSTEM_ROLES.__contains__, roles)))


def effort_variables(effort: str | None) -> dict[str, Any]:
    """The template variables for OpenAI's `reasoning_effort`."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
