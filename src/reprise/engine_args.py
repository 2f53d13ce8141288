"""The engine's settings as scripts for vLLM give them: by keyword, or through argparse."""

import os
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Self

from reprise.compat import FIXED, IGNORED, LISTS, SWITCHES, check_vllm_options, flag_of
from reprise.config import EngineConfig

_OTHERS = sorted(IGNORED | FIXED.keys())


def engine_config(options: Mapping[str, Any]) -> EngineConfig:
    """None means a setting's default. vLLM's other options must be harmless."""
    given = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()}
    own = {field.name: given.pop(field.name, None) for field in fields(EngineConfig)}
    check_vllm_options(given)
    for name, kind in ("max_logprobs", int), ("mm_processor_cache_gb", float):
        if isinstance(own[name], str):  # Released programs may give these as text.
            with suppress(ValueError):
                own[name] = kind(own[name])
    return EngineConfig(**{name: value for name, value in own.items() if value is not None})


@dataclass(frozen=True, init=False)
class EngineArgs(EngineConfig):
    """A model and the keyword arguments of `LLM`, for `LLM.from_engine_args`."""

    model: str

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        vars(self).update(vars(engine_config(options)), model=os.fspath(model))

    @staticmethod
    def add_cli_args(parser: ArgumentParser) -> ArgumentParser:
        parser.add_argument("--model", required=True)
        for field in fields(EngineConfig):
            reading: dict[str, Any] = {"type": partial(_convert, field.type)}
            if field.type is bool:
                reading = {"action": BooleanOptionalAction}
            elif isinstance(field.default, tuple):
                reading = {"nargs": "+"}
            parser.add_argument(flag_of(field.name), default=field.default, **reading)
        for name in _OTHERS:
            reading = {"action": BooleanOptionalAction} if name in SWITCHES else {}
            reading = {"nargs": "+"} if name in LISTS else reading
            parser.add_argument(flag_of(name), help=SUPPRESS, **reading)
        return parser

    @classmethod
    def from_cli_args(cls, args: Namespace) -> Self:
        names = (*(field.name for field in fields(cls)), *_OTHERS)
        return cls(**{name: getattr(args, name) for name in names if name in args})


def _convert(kind: Any, text: str) -> Any:
    import cyclopts

    try:
        return cyclopts.convert(kind, [text])
    except cyclopts.CoercionError as error:
        raise ValueError(text) from error  # Which argparse reports as a mistake in that flag.
