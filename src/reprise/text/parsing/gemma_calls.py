"""Reading Gemma 4's calls into JSON. Their keys are bare, and their quotes are a token."""

import re

from reprise.text.formats.arguments import QUOTE, escaped, read_value, to_json
from reprise.text.formats.reply import ReplyFormat
from reprise.text.formats.schema import Schema, properties
from reprise.text.parsing.scanner import Scanner, Step

_END = "<tool_call|>"
_NAME = re.compile(r"\s*call:([^\s<{}]+)\s*\{")
_KEY = re.compile(r'(?:<\|"\|>|")?([^:{}<"]+)(?:<\|"\|>|")?:')


def read_gemma(scanner: Scanner, fmt: ReplyFormat) -> Step[None]:
    while (yield from scanner.until(scanner.content, "<|tool_call>")):
        if name := (yield from scanner.match(_NAME, "{")):
            scanner.call(name[1])
            yield from _arguments(scanner, _keys_with_colons(fmt.tool(name[1])))
        else:
            scanner.content(scanner.consumed)


def _keys_with_colons(tool: Schema) -> list[str]:
    """The schema's keys that contain a colon, longest first. A colon ends every other key."""
    keys, nodes = set[str](), list[object]([tool])
    for node in nodes:
        if isinstance(node, dict):
            keys.update(key for key in properties(node) if ":" in key)
        nodes += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return sorted(keys, key=len, reverse=True)


def _arguments(scanner: Scanner, colon_keys: list[str]) -> Step[None]:
    """A call that breaks off stays broken JSON, so that no client runs half of it."""
    scanner.arguments("{")
    closers, comma = ["}"], ""
    while closers and not (yield from scanner.accept(_END)):
        if (yield from scanner.accept(closers[-1])):
            scanner.arguments(closers.pop())
            comma = ", "
        elif (yield from scanner.accept(",")):
            scanner.consumed = ""
        else:
            if not (yield from _member(scanner, comma, closers[-1] == "}", colon_keys)):
                return
            closer = yield from _value(scanner)
            closers += closer
            comma = "" if closer else ", "
    if closers:
        scanner.arguments("".join(reversed(closers)))
    else:
        yield from scanner.accept_in_call(_END)
    yield from scanner.skip(" \n")


def _member(scanner: Scanner, comma: str, keyed: bool, colon_keys: list[str]) -> Step[bool]:
    """Read up to where a value starts. False if none does."""
    yield from scanner.skip(" \t\r\n")
    if keyed:
        if (key := (yield from _key(scanner, colon_keys))) is None:
            return False
        comma += f"{to_json(key)}: "
    elif not (yield from scanner.has(0)) or scanner.text[0] == "}":
        return False
    scanner.arguments(comma)
    return True


def _key(scanner: Scanner, colon_keys: list[str]) -> Step[str | None]:
    for key in colon_keys:
        for quote in ("", QUOTE):
            if (yield from scanner.accept(f"{quote}{key}{quote}:")):
                return key
    found = yield from scanner.match_in_call(_KEY, ":")
    return found[1].strip() if found else None


def _value(scanner: Scanner) -> Step[str]:
    """Read a scalar and return "", or read an opening bracket and return its closing one."""
    for opener, closer in (("{", "}"), ("[", "]")):
        if (yield from scanner.accept(opener)):
            scanner.arguments(opener)
            return closer
    if (yield from scanner.accept(QUOTE)):
        scanner.arguments('"')
        if (yield from scanner.until(lambda text: scanner.arguments(escaped(text)), QUOTE)):
            scanner.arguments('"')
        return ""
    parts: list[str] = []
    yield from scanner.until(parts.append, ",", "}", "]", _END)
    scanner.put_back()
    scanner.arguments(read_value("".join(parts).strip())[1])
    return ""
