"""Reading text that is still arriving, and collecting the pieces of a reply that it holds."""

import re
from collections.abc import Callable, Generator
from functools import partial
from typing import Literal, NamedTuple, TypeVar

from reprise.text.tokenizing.stops import safe_length

Kind = Literal["reasoning", "content", "call", "arguments"]
Sink = Callable[[str], None]
_T = TypeVar("_T")
# A step of a parser. It yields whenever it needs more text.
Step = Generator[None, None, _T]

_LONGEST_HEAD = 200


class Fragment(NamedTuple):
    kind: Kind
    text: str  # For a call, the function's name. Its arguments follow.
    call_id: str = ""  # If the model wrote one.


class Reader:
    """No step's result depends on how much of the text has arrived."""

    def __init__(self) -> None:
        self.text = ""
        self.final = False
        self.passed = ""  # Marks that were read for a call, and are content if none follows.
        self.pieces: list[Fragment] = []
        self.reasoning = partial(self._emit, "reasoning")
        self.content = partial(self._emit, "content")
        self.arguments = partial(self._emit, "arguments")

    def call(self, name: str, call_id: str = "") -> None:
        self.passed = ""
        self.pieces.append(Fragment("call", name, call_id))

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def put_back(self) -> None:
        """Leave the marks that were passed to be read again."""
        self.text, self.passed = self.passed + self.text, ""

    def has(self, index: int) -> Step[bool]:
        while index >= len(self.text) and not self.final:
            yield
        return index < len(self.text)

    def first_visible(self, blank: str = " \t\r\n") -> Step[int]:
        at = 0
        while (yield from self.has(at)) and self.text[at] in blank:
            at += 1
        return at

    def skip(self, blank: str) -> Step[None]:
        while (yield from self.has(0)) and self.text[0] in blank:
            self.text = self.text.lstrip(blank)

    def accept(self, mark: str) -> Step[bool]:
        """Pass the mark if, white space aside, it comes next."""
        start = yield from self.first_visible()
        for at, character in enumerate(mark, start):
            if not (yield from self.has(at)) or self.text[at] != character:
                return False
        self.passed += self.take(start + len(mark))
        return True

    def head(self, pattern: re.Pattern[str], end: str) -> Step[re.Match[str] | None]:
        """Pass a short text that fits the pattern, which must look no further than `end`."""
        while end not in self.text and len(self.text) < _LONGEST_HEAD and not self.final:
            yield
        if found := pattern.match(self.text, endpos=_LONGEST_HEAD):
            self.passed += self.take(found.end())
        return found

    def until(self, sink: Sink, *marks: str) -> Step[str]:
        """Hand on text up to the first of the marks, and pass and return that, if one comes."""
        while not (found := [(at, mark) for mark in marks if (at := self.text.find(mark)) >= 0]):
            sink(self.take(len(self.text) if self.final else safe_length(self.text, marks)))
            if self.final:
                return ""
            yield
        at, mark = min(found)
        sink(self.take(at))
        self.passed = self.take(len(mark))
        return mark

    def _emit(self, kind: Kind, text: str) -> None:
        self.passed = ""
        if text:
            self.pieces.append(Fragment(kind, text))
