"""Checks for values that come from users."""

import math
import re
import reprlib
from array import array
from collections.abc import Collection, Mapping
from dataclasses import fields
from numbers import Integral, Real
from types import NoneType
from typing import Any, Literal, Union, get_args, get_origin

import numpy as np

from reprise.errors import InvalidValue

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def _require_range(field: str, value: object, kind: type, low: float, high: float) -> None:
    if isinstance(value, kind) and not isinstance(value, bool) and low <= value <= high:  # type: ignore[operator]
        return
    noun = "an integer" if kind is Integral else "a number"
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    raise InvalidValue(f"{field} must be {noun} {bounds}, not {reprlib.repr(value)}.", field)


def require_integer(field: str, value: object, low: int, high: float = math.inf) -> None:
    _require_range(field, value, Integral, low, high)


def require_number(field: str, value: object, low: float, high: float) -> None:
    _require_range(field, value, Real, low, high)


def require_choice(field: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        listed = ", ".join(map(str, choices))
        raise InvalidValue(f"{field} cannot be {reprlib.repr(value)}. Use one of: {listed}.", field)


def require_declared_choices(settings: Any) -> None:
    """Check each field of a dataclass whose type is bool or a Literal."""
    for field in fields(settings):
        kinds = get_args(field.type) if get_origin(field.type) is Union else (field.type,)
        if field.type is bool:
            choices: Collection[object] = True, False
        elif all(get_origin(kind) is Literal or kind is NoneType for kind in kinds):
            choices = [choice for kind in kinds for choice in get_args(kind) or [None]]
        else:
            continue
        require_choice(field.name, getattr(settings, field.name), choices)


def require_type(field: str, value: object, kind: type, noun: str | None = None) -> None:
    if not isinstance(value, kind):
        raise InvalidValue(f"{field} must be {noun or 'a ' + kind.__name__}.", field)


def require_token_ids(field: str, ids: Collection[int], vocab_size: int) -> None:
    if isinstance(ids, array) and ids.typecode == "I" and np.max(ids, initial=0) < vocab_size:
        return
    for token in ids:
        if not (type(token) is int or isinstance(token, Integral)) or not 0 <= token < vocab_size:
            raise InvalidValue(
                f"Token id {reprlib.repr(token)} is out of vocabulary. In {field}, use ids from 0 "
                f"to {vocab_size - 1}.",
                field,
            )


def parse_duration(field: str, given: object) -> float:
    """Seconds, from a number or from text such as 5m."""
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhd]?)", str(given).strip().lower()):
        seconds = float(match[1]) * _SECONDS[match[2]]
        if 0 < seconds <= 30 * _SECONDS["d"]:
            return seconds
    raise InvalidValue(
        f"{field} needs a time such as 90s, 5m or 1h, of at most 30d, not {reprlib.repr(given)}.",
        field,
    )


def object_in(options: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A member of a JSON object that is an object itself. Empty if it is missing."""
    require_type(name, value := options.get(name) or {}, dict, "an object")
    return value
