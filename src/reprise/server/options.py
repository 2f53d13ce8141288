"""Turning the options of `reprise serve` into settings, whichever source they come from.

A source gives each value as text, a bool, a list or a dict, under its field's name.
"""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import Field, fields
from difflib import get_close_matches
from typing import Any

import cyclopts

from reprise.compat import FIXED, check_vllm_options, flag_of, lacking_feature
from reprise.errors import InvalidValue

Options = dict[str, Any]

_ALIASES = {
    "cc": "compilation_config",
    "device_memory_utilization": "gpu_memory_utilization",
    "dp": "data_parallel_size",
    "h": "help",
    "pp": "pipeline_parallel_size",
    "q": "quantization",
    "sc": "speculative_config",
    "tp": "tensor_parallel_size",
}
# If one of these came out empty, the server would have no key, no TLS, or every interface open.
_NEVER_EMPTY = {
    "api_key": "In YAML, put quotes around a key that starts with # or is not plain text.",
    "ssl_certfile": "To serve plain HTTP, leave it out.",
    "host": "To listen on every interface, give 0.0.0.0.",
}


def option_name(spelling: str) -> str:
    """The field's name for a flag, which may have dashes or be one of vLLM's short forms."""
    name = spelling.lstrip("-").replace("-", "_")
    return "optimization_level" if re.fullmatch(r"O\d?", name) else _ALIASES.get(name, name)


def json_or_text(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text


def read_mapping(entries: Iterable[tuple[object, Any]]) -> Options:
    """The options in a config. An entry without a value keeps its default, and the last wins."""
    options: Options = {}
    for key, value in entries:
        name = option_name(str(key).lower())
        if name.startswith("no_") and isinstance(value, bool):
            name, value = name.removeprefix("no_"), not value
        if value is None and name not in ("api_key", "ssl_certfile"):
            options.pop(name, None)
        else:
            _require_filled(name, value)  # Now, before a later entry can hide it.
            options[name] = value
    return options


def build_settings(options: Options, *kinds: type) -> tuple[Any, ...]:
    """The model's name, and an instance of each of these dataclasses."""
    if "api_key" not in options and (key := os.environ.get("VLLM_API_KEY")) is not None:
        if not key:
            raise InvalidValue("VLLM_API_KEY is empty. Put a key in it, or unset it to have none.")
        options = options | {"api_key": key}
    if os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true"):
        options = {"allow_runtime_lora_updating": options.get("enable_lora", False)} | options
    own = ["model", *(field.name for kind in kinds for field in fields(kind))]
    try:
        others = {name: value for name, value in options.items() if name not in own}
        check_vllm_options(others, flag_of)
    except InvalidValue as error:
        nearest = get_close_matches(error.field or "", [*own, "config"], 1, 0.75)
        if nearest and error.field not in FIXED and not lacking_feature(error.field or ""):
            raise InvalidValue(f"{error} The nearest flag is {flag_of(nearest[0])}.") from None
        raise
    if len(model := _texts(options.get("model", []))) != 1:
        raise InvalidValue(
            "Name a model, as in `reprise serve HuggingFaceTB/SmolLM2-360M-Instruct`."
        )
    return model[0], *(_build(kind, options) for kind in kinds)


def _build(kind: type, options: Options) -> object:
    given = [field for field in fields(kind) if field.name in options]
    return kind(**{field.name: _convert(field, options[field.name]) for field in given})


def _convert(field: Field[Any], value: object) -> object:
    """The value in its field's type, read as every other command reads its flags."""
    _require_filled(field.name, value)
    if not (texts := _texts(value)):
        return field.default
    if field.name == "allowed_origins" and isinstance(listed := json_or_text(texts[0]), list):
        texts = _texts(listed)  # vLLM takes these as one JSON list.
    if isinstance(field.default, tuple):
        return tuple(texts)
    if len(texts) > 1:
        raise InvalidValue(f"{field.name} takes one value, not a list.", field.name)
    try:
        return cyclopts.convert(field.type, texts)
    except cyclopts.CoercionError as error:
        error.verbose = False
        raise InvalidValue(f"{field.name} cannot be used. {error}", field.name) from None


def _texts(value: object) -> list[str]:
    items = value if isinstance(value, list | tuple) else [value]
    return [json.dumps(item) if isinstance(item, dict) else str(item) for item in items]


def _require_filled(name: str, value: object) -> None:
    if name not in _NEVER_EMPTY:
        return
    for item in (value if isinstance(value, list | tuple) else [value]) or [None]:
        text = str(item) if type(item) is int or isinstance(item, str | os.PathLike) else ""
        if not text or text != text.strip():
            raise InvalidValue(
                f"{name} is empty, is not text, or has white space at an end. Check where it "
                f"comes from. {_NEVER_EMPTY[name]}",
                name,
            )
