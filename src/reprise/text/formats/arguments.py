"""How arguments are spelled where they are not JSON."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from reprise.text.chat.template import to_json

QUOTE = '<|"|>'  # Gemma's. Nothing between two of them is escaped.
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}


@dataclass(frozen=True)
class Notation:
    kind: Literal["json", "xml", "gemma"] = "json"
    # Many templates print `True` or `None` where JSON has `true` or `null`.
    python_words: frozenset[str] = frozenset()

    def arguments(self, arguments: Any) -> str:
        if self.kind == "json":
            return to_json(arguments)
        arguments = arguments if isinstance(arguments, Mapping) else {}
        if self.kind == "gemma":
            return self.value(arguments)
        pairs = arguments.items()
        return "".join(f"<parameter={key}>\n{self.value(v)}\n</parameter>\n" for key, v in pairs)

    def value(self, value: Any) -> str:
        if isinstance(value, str):
            return QUOTE + value + QUOTE if self.kind == "gemma" else value
        if value is None or isinstance(value, bool):
            return str(value) if str(value) in self.python_words else to_json(value)
        if isinstance(value, int | float):
            return str(value)
        if self.kind != "gemma":
            return to_json(value)
        if isinstance(value, Mapping):
            keys = sorted(value, key=str.lower)
            return "{" + ",".join(f"{key}:{self.value(value[key])}" for key in keys) + "}"
        return "[" + ",".join(map(self.value, value)) + "]"


def read_value(text: str) -> tuple[Any, str]:
    """The value that unquoted text stands for, and JSON for it. What is no JSON is a string."""
    spelled = _CONSTANTS.get(text.strip().lower(), text.strip())
    try:
        return json.loads(spelled, parse_constant=_refuse), spelled
    except (ValueError, RecursionError):
        return text, to_json(text)


def escaped(text: str) -> str:
    """As a part of a JSON string."""
    return to_json(text)[1:-1]


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}.")
