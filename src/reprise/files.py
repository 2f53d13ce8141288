"""Reading the files that come with a model, and those that users bring."""

import json
import os
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any, TypeVar

from reprise.errors import InvalidValue, ModelError
from reprise.records import scan_records

Json = TypeVar("Json", dict[str, Any], list[Any])


def user_cache_folder() -> Path:
    """For what is worth remembering between starts, and can be found out again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "reprise").expanduser()


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    return {} if optional and not path.exists() else read_json_of(dict, path)


def read_json_of(kind: type[Json], path: Path) -> Json:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ModelError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, kind):
        raise ModelError(f"{path} must hold a JSON {'object' if kind is dict else 'list'}.")
    return content


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object of a JSON or JSON Lines file, and where it starts. Raises at a bad one."""
    line = None
    with open_file(path) as file:
        for line, record in scan_records(file):
            if isinstance(record, str):
                raise InvalidValue(f"Line {line} of {path} {record}")
            yield f"Line {line} of {path}", record
    if line is None:
        raise InvalidValue(f"{path} is empty.")


def open_file(path: Path) -> BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise InvalidValue(f"Cannot read {path}: {error.strerror}.") from error


def read_prefixes(path: Path) -> list[dict[str, Any]]:
    """Request bodies from a JSON file. Any other file is the system prompt of one request."""
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return [body for _, body in read_records(path)]
    return [{"system": read_text(path).rstrip("\n")}]
