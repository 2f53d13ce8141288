"""Reading calls whose arguments are a JSON object: Hermes', Llama's and Mistral's."""

import json
import re
from typing import Any

from reprise.text.chat.template import to_json
from reprise.text.formats.reply import ReplyFormat
from reprise.text.parsing.scanner import Reader, Sink, Step

_OBJECT_HEAD = re.compile(
    r'\s*\{\s*"name"\s*:\s*"([\w.:-]+)"\s*,\s*"(arguments|parameters)"\s*:\s*'
)
_BARE_HEAD = re.compile(r"\s*([\w.:-]+)(?:\[CALL_ID\](\w+))?(?:\[ARGS\])?\s*(?=\{)")


def read_hermes(reader: Reader, form: ReplyFormat) -> Step[None]:
    while (yield from reader.until(reader.content, "\n<tool_call>", "<tool_call>")):
        if (yield from _object(reader, form)):
            yield from reader.accept("</tool_call>")
            yield from reader.skip(" \n")


def read_llama(reader: Reader, form: ReplyFormat) -> Step[None]:
    yield from reader.accept("<|python_tag|>")
    while (yield from _object(reader, form)):
        if not (yield from reader.accept(";")):
            return (yield from reader.skip(" \n"))
    return None


def read_mistral(reader: Reader, form: ReplyFormat) -> Step[None]:
    while (yield from reader.until(reader.content, "[TOOL_CALLS]")):
        if (yield from reader.accept("[")):
            while (yield from _object(reader, form)):
                if not (yield from reader.accept(",")):
                    yield from reader.accept("]")
                    break
        elif head := (yield from reader.head(_BARE_HEAD, "{")):
            reader.call(head[1], head[2] or "")
            yield from _bracketed(reader, reader.arguments)
        else:
            reader.content(reader.passed)


def _object(reader: Reader, form: ReplyFormat) -> Step[bool]:
    """Read a call that is a JSON object. Its arguments stream if its name comes first."""
    start = yield from reader.first_visible()
    if not reader.text.startswith("{", start):
        reader.content(reader.passed)
        return False
    # The id that follows the arguments has to be known before the call is announced.
    streams = form.calls and "CALL_NUMBER" not in form.calls.call
    brackets, at = _Brackets(), start
    while (at == start or brackets.depth) and (yield from reader.has(at)):
        if streams and brackets.depth == 1 and reader.text[at] == "{":
            streams = False
            head = _OBJECT_HEAD.fullmatch(reader.text, 0, at)
            if head and _may_call(reader, form, head[1]):
                reader.take(at)
                reader.call(head[1])
                yield from _bracketed(reader, reader.arguments)
                if (yield from reader.accept(",")):
                    yield from _bracketed(reader, lambda _: None, depth=1)
                else:
                    yield from reader.accept("}")
                reader.passed = ""
                return True
        brackets.step(reader.text[at])
        at += 1
    return _whole_object(reader, form, reader.take(at))


def _whole_object(reader: Reader, form: ReplyFormat, text: str) -> bool:
    try:
        call: dict[str, Any] = json.loads(text)
        arguments = call.get("arguments", call.get("parameters", {} if reader.passed else None))
        spelled = arguments if isinstance(arguments, str) else to_json(arguments, allow_nan=False)
    except (ValueError, RecursionError):
        arguments = None
    if arguments is None or not _may_call(reader, form, call.get("name")):
        reader.content(reader.passed + text)
        return False
    call_id = call.get("id")
    reader.call(call["name"], str(call_id) if type(call_id) in (str, int) else "")
    reader.arguments(spelled)
    return True


def _may_call(reader: Reader, form: ReplyFormat, name: object) -> bool:
    """Where no mark announces a call, only a function's name tells it from other JSON."""
    return isinstance(name, str) and bool(name) and bool(reader.passed or form.tool(name))


def _bracketed(reader: Reader, sink: Sink, depth: int = 0) -> Step[None]:
    """Hand on JSON up to the bracket that closes it."""
    brackets = _Brackets(depth)
    while (yield from reader.has(0)):
        for at, character in enumerate(reader.text):
            brackets.step(character)
            if not brackets.depth:
                return sink(reader.take(at + 1))
        sink(reader.take(len(reader.text)))
    return None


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
