"""Reading Gemma 4's calls into JSON. Their keys are bare, and their quotes are a token."""

import re

from reprise.text.chat.template import to_json
from reprise.text.formats.arguments import QUOTE, escaped, read_value
from reprise.text.formats.reply import ReplyFormat
from reprise.text.formats.schema import Schema, properties
from reprise.text.parsing.scanner import Reader, Step

_END = "<tool_call|>"
_NAME = re.compile(r"\s*call:([^\s<{}]+)\s*\{")
_KEY = re.compile(r'(?:<\|"\|>|")?([^:{}<"]+)(?:<\|"\|>|")?:')


def read_gemma(reader: Reader, form: ReplyFormat) -> Step[None]:
    while (yield from reader.until(reader.content, "<|tool_call>")):
        if name := (yield from reader.head(_NAME, "{")):
            reader.call(name[1])
            yield from _arguments(reader, _keys_with_colons(form.tool(name[1])))
        else:
            reader.content(reader.passed)


def _keys_with_colons(tool: Schema) -> list[str]:
    """A colon ends any other key. The longest come first."""
    keys, nodes = set[str](), list[object]([tool])
    for node in nodes:
        if isinstance(node, dict):
            keys.update(key for key in properties(node) if ":" in key)
        nodes += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return sorted(keys, key=len, reverse=True)


def _arguments(reader: Reader, odd_keys: list[str]) -> Step[None]:
    """A call that breaks off stays broken JSON, so that no client runs half of it."""
    reader.arguments("{")
    closers, comma = ["}"], ""
    while closers and not (yield from reader.accept(_END)):
        if (yield from reader.accept(closers[-1])):
            reader.arguments(closers.pop())
            comma = ", "
        elif (yield from reader.accept(",")):
            reader.passed = ""
        else:
            if not (yield from _member(reader, comma, closers[-1] == "}", odd_keys)):
                return
            closer = yield from _value(reader)
            closers += closer
            comma = "" if closer else ", "
    if closers:
        reader.arguments("".join(reversed(closers)))
    else:
        yield from reader.accept(_END)
    yield from reader.skip(" \n")


def _member(reader: Reader, comma: str, keyed: bool, odd_keys: list[str]) -> Step[bool]:
    """Read up to where a value starts. False if none does."""
    yield from reader.skip(" \t\r\n")
    if keyed:
        if (key := (yield from _key(reader, odd_keys))) is None:
            return False
        comma += f"{to_json(key)}: "
    elif not (yield from reader.has(0)) or reader.text[0] == "}":
        return False
    reader.arguments(comma)
    return True


def _key(reader: Reader, odd_keys: list[str]) -> Step[str | None]:
    for key in odd_keys:
        for quote in ("", QUOTE):
            if (yield from reader.accept(f"{quote}{key}{quote}:")):
                return key
    found = yield from reader.head(_KEY, ":")
    return found[1].strip() if found else None


def _value(reader: Reader) -> Step[str]:
    """Read a value, or only the bracket that opens it. Then returns the one that will close it."""
    for opener, closer in (("{", "}"), ("[", "]")):
        if (yield from reader.accept(opener)):
            reader.arguments(opener)
            return closer
    if (yield from reader.accept(QUOTE)):
        reader.arguments('"')
        if (yield from reader.until(lambda text: reader.arguments(escaped(text)), QUOTE)):
            reader.arguments('"')
        return ""
    parts: list[str] = []
    yield from reader.until(parts.append, ",", "}", "]", _END)
    reader.put_back()
    reader.arguments(read_value("".join(parts).strip())[1])
    return ""
