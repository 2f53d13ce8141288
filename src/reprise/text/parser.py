"""Splitting a reply into reasoning, content and tool calls, as it arrives."""

import json
import re
from collections.abc import Generator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from reprise.text.formats import ReplyForm
from reprise.text.stops import safe_length
from reprise.text.template import to_json

Kind = Literal["reasoning", "content", "call", "arguments"]
_T = TypeVar("_T")
# A step of the parser. It yields whenever it needs more text.
Step = Generator[None, None, _T]

_OBJECT_HEAD = re.compile(
    r'\s*\{\s*"name"\s*:\s*"([\w.:-]+)"\s*,\s*"(arguments|parameters)"\s*:\s*'
)
_BARE_HEAD = re.compile(r"\s*([\w.:-]+)(?:\[CALL_ID\](\w+))?(?:\[ARGS\])?\s*(?=\{)")
_LONGEST_HEAD = 200


class Piece(NamedTuple):
    kind: Kind
    text: str  # For a call, the function's name. Its arguments follow.
    call_id: str = ""  # If the model wrote one.


class ReplyParser:
    """The pieces add up to the same reply however the text is cut. What is no call is content."""

    def __init__(self, form: ReplyForm) -> None:
        self._form = form
        self._text = ""
        self._final = False
        self._passed = ""  # Marks that were read for a call, and are content if none follows.
        self._pieces: list[Piece] = []
        self._steps = self._reply()

    def feed(self, text: str, final: bool = False) -> list[Piece]:
        self._text += text
        self._final = final
        next(self._steps, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _reply(self) -> Step[None]:
        thinking, calls = self._form.thinking, self._form.calls
        if thinking and (self._form.thinking_begun or (yield from self._accept(thinking.opening))):
            yield from self._skip(thinking.padding)
            yield from self._until(
                "reasoning", thinking.padding + thinking.closing, thinking.closing
            )
            yield from self._skip(thinking.padding)
            self._passed = ""
        if calls:
            families = {
                "hermes": self._hermes,
                "mistral": self._mistral,
                "llama3_json": self._llama,
            }
            yield from families[calls.family]()
        yield from self._until("content")

    def _hermes(self) -> Step[None]:
        while (yield from self._until("content", "\n<tool_call>", "<tool_call>")):
            if (yield from self._object()):
                yield from self._accept("</tool_call>")
                yield from self._skip(" \n")

    def _llama(self) -> Step[None]:
        yield from self._accept("<|python_tag|>")
        while (yield from self._object()):
            if not (yield from self._accept(";")):
                return (yield from self._skip(" \n"))
        return None

    def _mistral(self) -> Step[None]:
        while (yield from self._until("content", "[TOOL_CALLS]")):
            if (yield from self._accept("[")):
                while (yield from self._object()):
                    if not (yield from self._accept(",")):
                        yield from self._accept("]")
                        break
                continue
            while "{" not in self._text and len(self._text) < _LONGEST_HEAD and not self._final:
                yield
            if head := _BARE_HEAD.match(self._text, endpos=_LONGEST_HEAD):
                self._take(head.end())
                self._call(head[1], head[2] or "")
                yield from self._brackets("arguments")
            else:
                self._emit("content", self._passed)

    def _object(self) -> Step[bool]:
        """Read a call that is a JSON object. Its arguments stream if its name comes first."""
        start = yield from self._first_visible()
        if not self._text.startswith("{", start):
            self._emit("content", self._passed)
            return False
        # The id that follows the arguments has to be known before the call is announced.
        streams = self._form.calls and "CALL_NUMBER" not in self._form.calls.call
        brackets, at = _Brackets(), start
        while (at == start or brackets.depth) and (yield from self._has(at)):
            if streams and brackets.depth == 1 and self._text[at] == "{":
                streams = False
                head = _OBJECT_HEAD.fullmatch(self._text, 0, at)
                if head and self._may_call(head[1]):
                    self._take(at)
                    self._call(head[1])
                    yield from self._brackets("arguments")
                    if (yield from self._accept(",")):
                        yield from self._brackets(None, depth=1)
                    else:
                        yield from self._accept("}")
                    self._passed = ""
                    return True
            brackets.step(self._text[at])
            at += 1
        return self._whole_object(self._take(at))

    def _whole_object(self, text: str) -> bool:
        try:
            call: dict[str, Any] = json.loads(text)
        except (ValueError, RecursionError):
            call = {}
        arguments = call.get("arguments", call.get("parameters", {} if self._passed else None))
        if arguments is None or not self._may_call(call.get("name")):
            self._emit("content", self._passed + text)
            return False
        self._call(call["name"], str(call.get("id", "")))
        self._emit("arguments", arguments if isinstance(arguments, str) else to_json(arguments))
        return True

    def _may_call(self, name: object) -> bool:
        """Where no mark announces a call, only a function's name tells it from other JSON."""
        if self._passed:
            return isinstance(name, str) and bool(name)
        return any(tool["name"] == name for tool in self._form.tools)

    def _call(self, name: str, call_id: str = "") -> None:
        self._passed = ""
        self._pieces.append(Piece("call", name, call_id))

    def _emit(self, kind: Kind | None, text: str) -> None:
        self._passed = ""
        if kind and text:
            self._pieces.append(Piece(kind, text))

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken

    def _has(self, index: int) -> Step[bool]:
        while index >= len(self._text) and not self._final:
            yield
        return index < len(self._text)

    def _first_visible(self, blank: str = " \t\r\n") -> Step[int]:
        at = 0
        while (yield from self._has(at)) and self._text[at] in blank:
            at += 1
        return at

    def _skip(self, blank: str) -> Step[None]:
        self._take((yield from self._first_visible(blank)))

    def _accept(self, mark: str) -> Step[bool]:
        """Pass the mark if, white space aside, it comes next."""
        start = yield from self._first_visible()
        for at, character in enumerate(mark, start):
            if not (yield from self._has(at)) or self._text[at] != character:
                return False
        self._passed += self._take(start + len(mark))
        return True

    def _until(self, kind: Kind, *marks: str) -> Step[bool]:
        """Emit text up to the first of the marks, and pass that. False if none ever comes."""
        while not (found := _find(self._text, marks)):
            safe = len(self._text) if self._final else safe_length(self._text, marks)
            self._emit(kind, self._take(safe))
            if self._final:
                return False
            yield
        self._emit(kind, self._take(found[0]))
        self._passed = self._take(len(found[1]))
        return True

    def _brackets(self, kind: Kind | None, depth: int = 0) -> Step[None]:
        """Emit JSON up to the bracket that closes it."""
        brackets = _Brackets(depth)
        while (yield from self._has(0)):
            for at, character in enumerate(self._text):
                brackets.step(character)
                if not brackets.depth:
                    return self._emit(kind, self._take(at + 1))
            self._emit(kind, self._take(len(self._text)))
        return None


def _find(text: str, marks: Sequence[str]) -> tuple[int, str] | None:
    return min(((at, mark) for mark in marks if (at := text.find(mark)) >= 0), default=None)


class _Brackets:
    """How deep in JSON a text is, a character at a time."""

    def __init__(self, depth: int = 0) -> None:
        self.depth = depth
        self._quoted = self._escaped = False

    def step(self, character: str) -> None:
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._quoted = not self._quoted
        elif self._quoted:
            self._escaped = character == "\\"
        else:
            self.depth += (character in "{[") - (character in "}]")
