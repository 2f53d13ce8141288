"""The conversation that every chat protocol is converted to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Message = Mapping[str, Any]
Tool = Mapping[str, Any]


@dataclass(frozen=True)
class Conversation:
    """What every chat protocol turns into. Messages and tools have OpenAI's shapes."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: str = "auto"  # Or none, or required.
    callable_tools: Sequence[str] | None = None  # Where not all of them are.
    parallel_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)


def effort_variables(effort: str | None) -> dict[str, Any]:
    """What templates call OpenAI's reasoning effort."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
