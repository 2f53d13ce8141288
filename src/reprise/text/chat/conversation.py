"""The conversation that every chat protocol is converted to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Message = Mapping[str, Any]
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


def effort_variables(effort: str | None) -> dict[str, Any]:
    """The template variables for OpenAI's `reasoning_effort`."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
