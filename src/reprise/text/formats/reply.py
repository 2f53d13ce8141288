"""How models write their reasoning and their tool calls."""

import re
import string
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from hashlib import sha256
from typing import Any

from reprise.text.formats.arguments import Notation

SLOT = re.compile("(NAME|ARGUMENTS|CALL_NUMBER)")
TAG = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])")  # What may be one special token.


@dataclass(frozen=True)
class Thinking:
    opening: str
    closing: str
    padding: str  # What templates put around the reasoning, and so is no part of it.
    gap: str = ""  # Between the closing and the answer.


THINK_TAGS = Thinking("<think>", "</think>", "\n", gap="\n\n")
THINK_BRACKETS = Thinking("[THINK]", "[/THINK]", "")
THOUGHT_CHANNEL = Thinking("<|channel>thought", "<channel|>", "\n")
# By vLLM's names for its parsers.
THINKING = {
    "qwen3": THINK_TAGS,
    "deepseek_r1": THINK_TAGS,
    "mistral": THINK_BRACKETS,
    "gemma4": THOUGHT_CHANNEL,
}
FAMILY_ALIASES = {"llama4_json": "llama3_json", "qwen3_xml": "qwen3_coder"}


@dataclass(frozen=True)
class CallFormat:
    """Calls are `opening`, then `call` with its slots filled, `between` each two, and `closing`."""

    family: str
    call: str
    between: str | None = None  # None where a turn has one call at most.
    opening: str = ""
    closing: str = ""
    after_text: str = "\n"  # Between a turn's text and its calls.
    notation: Notation = Notation()  # noqa: RUF009
    ends_thought: str = ""  # For models that may start a call with their reasoning left open.

    def write(self, calls: Sequence[dict[str, Any]]) -> str:
        def written(call: dict[str, Any]) -> str:
            slots = self._slots(call)
            return SLOT.sub(lambda slot: slots[slot[0]], self.call)

        between = "; " if self.between is None else self.between
        return self.opening + between.join(map(written, calls)) + self.closing

    def as_spelled_in(self, text: str, call: dict[str, Any]) -> "CallFormat | None":
        """This format with the white space that it has in `text`, if that holds the call."""
        written = replace(self, opening="", closing="").write([call])
        opening, middle = (
            r"\s*".join(map(re.escape, "".join(part.split()))) for part in (self.opening, written)
        )
        if not (found := re.search(f"({opening})({middle})", text)):
            return None
        spelled = found[2]
        for slot, value in self._slots(call).items():
            spelled = spelled.replace(value, slot)
        return replace(self, opening=found[1], call=spelled) if "ARGUMENTS" in spelled else None

    def call_id(self, given: str) -> str:
        """Mistral's templates take nothing but nine letters and digits."""
        if self.family != "mistral" or re.fullmatch("[a-zA-Z0-9]{9}", given):
            return given
        alphabet = string.ascii_letters + string.digits
        digest = sha256(given.encode(errors="replace")).digest()
        return "".join(alphabet[byte % len(alphabet)] for byte in digest[:9])

    def _slots(self, call: dict[str, Any]) -> dict[str, str]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        return {
            "NAME": name,
            "ARGUMENTS": self.notation.arguments(arguments),
            "CALL_NUMBER": call["id"],
        }


HERMES = CallFormat(
    "hermes", '<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>', between="\n"
)
CALL_FORMATS = (
    HERMES,
    CallFormat(
        "mistral",
        '{"name": "NAME", "arguments": ARGUMENTS, "id": "CALL_NUMBER"}',
        between=", ",
        opening="[TOOL_CALLS][",
        closing="]",
    ),
    CallFormat("mistral", "[TOOL_CALLS]NAME[CALL_ID]CALL_NUMBER[ARGS]ARGUMENTS", between=""),
    CallFormat("mistral", "[TOOL_CALLS]NAME[ARGS]ARGUMENTS", between=""),
    CallFormat("llama3_json", '{"name": "NAME", "parameters": ARGUMENTS}'),
    CallFormat(
        "qwen3_coder",
        "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
        between="\n",
        after_text="\n\n",
        notation=Notation("xml"),
        ends_thought="<tool_call>",
    ),
    CallFormat(
        "gemma4",
        "<|tool_call>call:NAMEARGUMENTS<tool_call|>",
        between="",
        after_text="",
        notation=Notation("gemma"),
        ends_thought="<|tool_call>",
    ),
)


@dataclass(frozen=True)
class ReplyFormat:
    """What may stand in one reply besides its content."""

    thinking: Thinking | None = None
    starts_in_reasoning: bool = False  # The prompt ends with the opening.
    calls: CallFormat | None = None
    tools: tuple[dict[str, Any], ...] = ()  # The functions that may be called.
    must_call: bool = False
    parallel_calls: bool = True

    def tool(self, name: str) -> dict[str, Any]:
        """The function of this name, or nothing."""
        return next((tool for tool in self.tools if tool["name"] == name), {})

    @property
    def tags(self) -> list[str]:
        """The tags that set the reply's parts apart."""
        written = [*astuple(self.thinking)] if self.thinking else []
        written += [self.calls.opening, self.calls.call] if self.calls else []
        return TAG.findall("".join(written))
