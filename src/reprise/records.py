"""Streaming the objects of a JSON array or of JSON Lines, gzipped or not."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from io import BufferedReader, TextIOWrapper
from typing import Any

_CHUNK = 1 << 16
_BETWEEN = re.compile(r"[\s,\[\]\ufeff]*")
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_NOT_TEXT = "is not UTF-8 text. Save it as UTF-8."

# Where a record starts, and either its object or the end of a sentence about its fault.
Record = tuple[int, dict[str, Any] | str]


def scan_records(file: BufferedReader) -> Iterator[Record]:
    """A fault costs its own record and no other. Memory is held for one record at a time."""
    source = gzip.open(file) if file.peek(2).startswith(b"\x1f\x8b") else file  # noqa: SIM115
    reader = TextIOWrapper(source, encoding="utf-8-sig", errors="surrogateescape")
    text, done, line, ended = "", 0, 1, False
    while True:
        gap = _BETWEEN.match(text, done)
        assert gap
        if ended and gap.end() == len(text):
            return
        record, stop = _parse(text, gap.end())
        if stop is not None or ended:
            yield line + gap[0].count("\n"), record
            line += text.count("\n", done, done := stop or len(text))
            continue
        try:
            more = reader.read(max(_CHUNK, len(text) - done))
        except (OSError, EOFError, zlib.error) as error:
            yield line + gap[0].count("\n"), f"and all after it cannot be read: {error}."
            return
        text, done, ended = text[done:] + more, 0, not more


def _parse(text: str, start: int) -> tuple[dict[str, Any] | str, int | None]:
    """A record or its fault, and where it stops unless more text could change that."""
    try:
        value, stop = json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        end = _end_of_broken(text, start)
        settled = text.find("\n", getattr(error, "pos", start)) >= 0
        reason = getattr(error, "msg", "it is nested too deeply, or has too long a number")
        fault = f"is not valid JSON: {reason.removesuffix(' at').removesuffix(' starting')}."
        undecoded = _UNDECODED.search(text, start, end or len(text))
        return _NOT_TEXT if undecoded else fault, end if settled else None
    if not isinstance(value, dict):
        end = stop if text.startswith(",", stop) else _end_of_broken(text, start)
        return "must be a JSON object.", end
    return _NOT_TEXT if not text.isascii() and _UNDECODED.search(text, start, stop) else value, stop


def _end_of_broken(text: str, start: int) -> int | None:
    """Its line's end or, for an indented object, that of the line which closes it."""
    indent = text[text.rfind("\n", 0, start) + 1 : start]
    if text.startswith("{\n ", start) or text.startswith("{\n\t", start):
        ending = re.compile(rf"\n\s{{0,{len(indent)}}}(?:\}}|(?=\{{))").search(text, start)
        return ending.end() if ending else None
    return end if (end := text.find("\n", start)) >= 0 else None
