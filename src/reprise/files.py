"""Reading the files that come with a model, and those that users bring."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from reprise.errors import InvalidValue, ModelError

_BETWEEN_RECORDS = re.compile(r"[\s,\[\]\ufeff]*")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ModelError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object.")
    return content


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object of a JSON or JSON Lines file, and where it starts."""
    text, decode = read_text(path), json.JSONDecoder().raw_decode
    start, stop, line = 0, 0, 1
    while (gap := _BETWEEN_RECORDS.match(text, stop)) and gap.end() < len(text):
        line += text.count("\n", start, start := gap.end())
        try:
            record, stop = decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InvalidValue(f"Line {line} of {path} is not valid JSON: {error}.") from error
        if not isinstance(record, dict):
            raise InvalidValue(f"Line {line} of {path} must be a JSON object.")
        yield f"Line {line} of {path}", record
    if not stop:
        raise InvalidValue(f"{path} is empty.")


def read_prefixes(path: Path) -> list[dict[str, Any]]:
    """The bodies in a JSON file, or one that has any other file as its system prompt."""
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return [body for _, body in read_records(path)]
    return [{"system": read_text(path).rstrip("\n")}]
