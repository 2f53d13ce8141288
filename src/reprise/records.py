"""Streaming the objects of a JSON array or of JSON Lines, gzipped or not."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from io import BufferedReader, RawIOBase, TextIOWrapper
from typing import Any

_CHUNK = 1 << 16
_BETWEEN = re.compile(r"[\s,\[\]\ufeff]*")
_OPENING = re.compile(r'\{"\w+"')
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_NOT_TEXT = "is not UTF-8 text. Save it as UTF-8."

# A line number, and either the object or an error that completes "Line 7 ...".
Record = tuple[int, dict[str, Any] | str]


def scan_records(file: BufferedReader) -> Iterator[Record]:
    """A malformed record is reported and skipped. Only one record is in memory at a time.

    Records that share a line are numbered as if each had its own.
    """
    source = _TolerantFile(file)
    reader = TextIOWrapper(BufferedReader(source), encoding="utf-8-sig", errors="surrogateescape")
    text, done, line, number, ended = "", 0, 1, 0, False
    while True:
        gap = _BETWEEN.match(text, done)
        assert gap
        if ended and gap.end() == len(text):
            break
        record, stop = _parse(text, gap.end(), ended)
        if stop is None and not ended:
            more = reader.read(max(_CHUNK, len(text) - done))
            text, done, ended = text[done:] + more, 0, not more
        elif stop is None and source.damage:
            break
        else:
            yield (number := max(number + 1, line + gap[0].count("\n"))), record
            line += text.count("\n", done, done := stop or len(text))
    if source.damage:
        number = max(number + 1, line + gap[0].count("\n"))
        yield number, f"and all after it cannot be read: {source.damage}."


class _TolerantFile(RawIOBase):
    """A file, gunzipped if need be, that ends at the first read error instead of raising it."""

    def __init__(self, file: BufferedReader) -> None:
        self._file = gzip.open(file) if file.peek(2).startswith(b"\x1f\x8b") else file  # noqa: SIM115
        self.damage: Exception | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return 0 if self.damage else self._file.readinto1(buffer)
        except (OSError, EOFError, zlib.error) as error:
            self.damage = error
            return 0


def _parse(text: str, start: int, ended: bool) -> tuple[dict[str, Any] | str, int | None]:
    """A record or its error, and its end. The end is None if more text could change it."""
    try:
        value, stop = json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        end = _end_of_broken(text, start)
        settled = ended or text.find("\n", getattr(error, "pos", start)) >= 0
        reason = getattr(error, "msg", "it is nested too deeply, or has too long a number")
        message = f"is not valid JSON: {reason.removesuffix(' at').removesuffix(' starting')}."
        undecoded = _UNDECODED.search(text, start, end or len(text))
        return _NOT_TEXT if undecoded else message, end if settled else None
    if not isinstance(value, dict):
        end = stop if text.startswith(",", stop) else _end_of_broken(text, start)
        return "must be a JSON object.", end
    return _NOT_TEXT if not text.isascii() and _UNDECODED.search(text, start, stop) else value, stop


def _end_of_broken(text: str, start: int) -> int | None:
    """Where a malformed record ends, which is usually at the end of its line.

    An indented object ends at its closing line, and one in a one-line array ends before the next
    object with the same first key.
    """
    indent = text[text.rfind("\n", 0, start) + 1 : start]
    if text.startswith("{\n ", start) or text.startswith("{\n\t", start):
        ending = re.compile(rf"\n\s{{0,{len(indent)}}}(?:\}}|(?=\{{))").search(text, start)
        return ending.end() if ending else None
    end, opening = text.find("\n", start), _OPENING.match(text, start)
    if opening and indent.rstrip().endswith((",", "[")):
        sibling = re.compile(rf", ?{re.escape(opening[0])}")
        if found := sibling.search(text, start, len(text) if end < 0 else end):
            return found.start()
    return None if end < 0 else end
