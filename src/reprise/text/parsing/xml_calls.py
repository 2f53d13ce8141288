"""Reading Qwen's XML calls into JSON. Only the tool's schema tells a string from other values."""

import re

from reprise.text.chat.template import to_json
from reprise.text.formats.arguments import escaped, read_value
from reprise.text.formats.reply import ReplyFormat
from reprise.text.formats.schema import TYPES, Schema, objects, options, properties
from reprise.text.parsing.scanner import Reader, Sink, Step

_OPENINGS = ("\n\n<tool_call>", "\n<tool_call>", "<tool_call>", "<function=")
_NAME = re.compile(r"([^\s<>]+)>")
_KEY = re.compile(r"([^<>\n]+)>")
_VALUE_ENDS = ("\n</parameter>", "</parameter>")
_UNCLOSED_ENDS = ("\n<parameter=", "\n</function>\n</tool_call>")
_AFTER_VALUE = ("<parameter=", "</function>", "</tool_call>")


def read_xml(reader: Reader, form: ReplyFormat) -> Step[None]:
    while mark := (yield from reader.until(reader.content, *_OPENINGS)):
        bare = mark == "<function="  # Models forget the outer tag, so a tool's name will do.
        opened = bare or (yield from reader.accept("<function="))
        name = (yield from reader.head(_NAME, ">")) if opened else None
        if not name or (bare and not form.tool(name[1])):
            reader.content(reader.passed)
            continue
        reader.call(name[1])
        yield from _arguments(reader, form.tool(name[1]).get("parameters") or {})


def _arguments(reader: Reader, root: Schema) -> Step[None]:
    """A call that breaks off stays broken JSON, so that no client runs half of it."""
    reader.arguments("{")
    comma = ""
    while (yield from reader.accept("<parameter=")):
        if not (key := (yield from reader.head(_KEY, ">"))):
            return reader.put_back()
        reader.arguments(f"{comma}{to_json(key[1])}: ")
        comma = ", "
        yield from _value(reader, _options(key[1], root))
    closings = (yield from reader.accept("</function>")), (yield from reader.accept("</tool_call>"))
    if any(closings):
        reader.arguments("}")
        yield from reader.skip(" \n")
    return None


def _options(key: str, root: Schema) -> list[Schema]:
    schemas = (properties(one).get(key, one.get("additionalProperties")) for one in objects(root))
    return [option for schema in schemas for option in options(schema, root)]


def _value(reader: Reader, allowed: list[Schema]) -> Step[None]:
    types = {option["type"] for option in allowed}
    if types <= {"string"}:
        reader.arguments('"')
        if (yield from _text(reader, lambda text: reader.arguments(escaped(text)))):
            reader.arguments('"')
        return
    parts: list[str] = []
    yield from _text(reader, parts.append)
    value, spelled = read_value(text := "".join(parts))
    kind = TYPES[type(value)]
    fits = kind != "string" and (kind in types or (kind == "integer" and "number" in types))
    fits &= all(option.get("const") != text for option in allowed)
    reader.arguments(spelled if fits or "string" not in types else to_json(text))


def _text(reader: Reader, sink: Sink) -> Step[bool]:
    """Hand on a value without the line breaks around it. False if the reply ends first."""
    if (yield from reader.has(0)) and reader.text[0] == "\n":
        reader.take(1)
    while mark := (yield from reader.until(sink, *_VALUE_ENDS, *_UNCLOSED_ENDS)):
        if mark in _UNCLOSED_ENDS:
            reader.put_back()
            return True
        if (yield from _at_tag(reader)):
            return True
        sink(mark)
    return False


def _at_tag(reader: Reader) -> Step[bool]:
    """Whether the call's next tag follows, as far as the reply goes."""
    start = yield from reader.first_visible()
    yield from reader.has(start + max(map(len, _AFTER_VALUE)) - 1)
    return any(tag.startswith(reader.text[start : start + len(tag)]) for tag in _AFTER_VALUE)
