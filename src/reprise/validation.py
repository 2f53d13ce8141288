"""Checks for values that come from users."""

import math
import reprlib
from array import array
from collections.abc import Collection
from numbers import Integral, Real

import numpy as np

from reprise.errors import InvalidValue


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


def require_token_ids(field: str, ids: Collection[int], vocab_size: int) -> None:
    if isinstance(ids, array) and ids.typecode == "I" and np.max(ids, initial=0) < vocab_size:
        return
    for token in ids:
        if not (type(token) is int or isinstance(token, Integral)) or not 0 <= token < vocab_size:
            raise InvalidValue(
                f"{field} holds {reprlib.repr(token)}, which is not a token of this model. "
                f"Use ids from 0 to {vocab_size - 1}.",
                field,
            )
