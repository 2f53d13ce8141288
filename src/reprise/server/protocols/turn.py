"""An assistant's turn as reasoning, content and tool calls, which every chat protocol renders."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from reprise.engine.delta import Delta
from reprise.text.formats.reply import ReplyFormat
from reprise.text.parsing.reply import ReplyParser
from reprise.text.parsing.scanner import Fragment


@dataclass
class Part:
    kind: Literal["reasoning", "content", "call"]
    index: int
    text: str = ""  # For a call, its arguments.
    name: str = ""
    call_id: str = ""


class Change(NamedTuple):
    """A part opens, grows and closes before the next one opens."""

    what: Literal["open", "grow", "close"]
    part: Part
    text: str = ""


class Turn:
    def __init__(self, reply_format: ReplyFormat, call_prefix: str = "call_") -> None:
        self.parts: list[Part] = []
        self.reasoning_tokens = 0
        self._reply_format = reply_format
        self._call_prefix = call_prefix
        self._parser = ReplyParser(reply_format)
        self._tokens = 0
        self._skipping = False  # Inside a second call, when the client allows only one.

    @property
    def calls(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "call"]

    def text(self, kind: str) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def add(self, delta: Delta) -> Iterator[Change]:
        self._tokens += 1
        for fragment in self._parser.feed(delta.text, final=delta.finish_reason is not None):
            yield from self._place(fragment)
        if delta.finish_reason and self.parts:
            yield Change("close", self.parts[-1])

    def _place(self, fragment: Fragment) -> Iterator[Change]:
        kind, reply_format = fragment.kind, self._reply_format
        if kind != "arguments":
            self._skipping = kind == "call" and bool(self.calls) and not reply_format.parallel_calls
        if self._skipping:
            return
        if kind == "reasoning":
            self.reasoning_tokens = self._tokens
        if kind == "call":
            assert reply_format.calls
            given = fragment.call_id or self._call_prefix + uuid.uuid4().hex[:24]
            call_id = reply_format.calls.call_id(given)
            yield from self._open(Part(kind, len(self.parts), name=fragment.text, call_id=call_id))
            return
        if kind != "arguments" and not (self.parts and self.parts[-1].kind == kind):
            yield from self._open(Part(kind, len(self.parts)))
        self.parts[-1].text += fragment.text
        yield Change("grow", self.parts[-1], fragment.text)

    def _open(self, part: Part) -> Iterator[Change]:
        if self.parts:
            yield Change("close", self.parts[-1])
        self.parts.append(part)
        yield Change("open", part)
