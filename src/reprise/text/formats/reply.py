"""How models write their reasoning and their tool calls."""

import re
import string
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from hashlib import sha256
from typing import Any

from reprise.text.formats.arguments import ArgumentSyntax

SLOT = re.compile("(NAME|ARGUMENTS|CALL_NUMBER)")  # The placeholders in `CallFormat.call`.
FREE_TEXT = "input"
TAG = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])")  # Text that may be a special token.


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    padding: str  # Templates add this around the reasoning, so the parser strips it.
    separator: str = ""  # Between the closing tag and the answer.


THINK_TAGS = ReasoningFormat("<think>", "</think>", "\n", separator="\n\n")
THINK_BRACKETS = ReasoningFormat("[THINK]", "[/THINK]", "")
THOUGHT_CHANNEL = ReasoningFormat("<|channel>thought", "<channel|>", "\n")
# By the values of --reasoning-parser.
REASONING_FORMATS = {
    "qwen3": THINK_TAGS,
    "deepseek_r1": THINK_TAGS,
    "mistral": THINK_BRACKETS,
    "gemma4": THOUGHT_CHANNEL,
}
PARSER_ALIASES = {"llama4_json": "llama3_json", "qwen3_xml": "qwen3_coder"}


@dataclass(frozen=True)
class CallFormat:
    """A turn's calls are written as `opening + between.join(calls) + closing`."""

    parser: str  # Its name for --tool-call-parser.
    call: str
    between: str | None = None  # None if a turn can hold only one call.
    opening: str = ""
    closing: str = ""
    after_text: str = "\n"  # Between a turn's text and its calls.
    syntax: ArgumentSyntax = ArgumentSyntax()  # noqa: RUF009
    ends_reasoning: str = ""  # A tag that starts a call even inside unclosed reasoning.

    def write(self, calls: Sequence[dict[str, Any]]) -> str:
        def written(call: dict[str, Any]) -> str:
            slots = self._slots(call)
            return SLOT.sub(lambda slot: slots[slot[0]], self.call)

        between = "; " if self.between is None else self.between
        return self.opening + between.join(map(written, calls)) + self.closing

    def as_rendered_in(self, text: str, call: dict[str, Any]) -> "CallFormat | None":
        """This format with the white space that `text` uses. None if `text` lacks the call."""
        written = replace(self, opening="", closing="").write([call])
        opening, middle = (
            r"\s*".join(map(re.escape, "".join(part.split()))) for part in (self.opening, written)
        )
        if not (found := re.search(f"({opening})({middle})", text)):
            return None
        pattern = found[2]
        for slot, value in self._slots(call).items():
            pattern = pattern.replace(value, slot)
        return replace(self, opening=found[1], call=pattern) if "ARGUMENTS" in pattern else None

    def call_id(self, given: str) -> str:
        """Mistral's templates accept only ids of nine letters and digits."""
        if self.parser != "mistral" or re.fullmatch("[a-zA-Z0-9]{9}", given):
            return given
        alphabet = string.ascii_letters + string.digits
        digest = sha256(given.encode(errors="replace")).digest()
        return "".join(alphabet[byte % len(alphabet)] for byte in digest[:9])

    def _slots(self, call: dict[str, Any]) -> dict[str, str]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        return {
            "NAME": name,
            "ARGUMENTS": self.syntax.arguments(arguments),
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
        syntax=ArgumentSyntax("xml"),
        ends_reasoning="<tool_call>",
    ),
    CallFormat(
        "gemma4",
        "<|tool_call>call:NAMEARGUMENTS<tool_call|>",
        between="",
        after_text="",
        syntax=ArgumentSyntax("gemma"),
        ends_reasoning="<|tool_call>",
    ),
)


@dataclass(frozen=True)
class ReplyFormat:
    """The reasoning and tool calls that one reply may hold. Parser and grammar both follow it."""

    reasoning: ReasoningFormat | None = None
    starts_in_reasoning: bool = False  # The prompt ends with the opening tag.
    calls: CallFormat | None = None
    # The functions that may be called. One may be `strict`, and have a `grammar` for its
    # one argument, which is then named `FREE_TEXT`. Its `origin` is the protocol's own note on it.
    tools: tuple[dict[str, Any], ...] = ()
    must_call: bool = False
    parallel_calls: bool = True

    def tool(self, name: str) -> dict[str, Any]:
        """The function with this name, or {}."""
        return next((tool for tool in self.tools if tool["name"] == name), {})

    @property
    def reasoning_ends(self) -> list[str]:
        """The closing tag, and any tag that starts a call though the reasoning is still open."""
        ends = [self.reasoning.closing] if self.reasoning else []
        if self.calls and self.calls.ends_reasoning and not self.must_call:
            ends.append(self.calls.ends_reasoning)
        return ends

    @property
    def constrains_calls(self) -> bool:
        """Whether calls need a grammar: one is required, or some function is strict."""
        return self.must_call or any(tool.get("strict") for tool in self.tools)

    @property
    def tags(self) -> list[str]:
        """The tags that the parser must see, even if they are special tokens."""
        written = [*astuple(self.reasoning)] if self.reasoning else []
        written += [self.calls.opening, self.calls.call] if self.calls else []
        return TAG.findall("".join(written))
