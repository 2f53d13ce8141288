"""`--request-log`: a line for each request, in the order of their admission."""

import logging
import operator
import os
import time
import uuid
from collections import Counter, OrderedDict
from dataclasses import astuple
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field

from reprise.cache.layout import Layout
from reprise.cache.sequence import RetentionPriority
from reprise.config import (
    MAX_BLOCK_SIZE,
    EvictionPolicy,
    ReasoningParser,
    TokenizerMode,
    ToolParser,
)
from reprise.engine.branch import RequestState
from reprise.engine.engine import Engine
from reprise.engine.observer import Observer
from reprise.engine.sequence import Sequence
from reprise.errors import InvalidValue
from reprise.server.http.json_io import to_json

log = logging.getLogger(__name__)
# At most so many ended requests wait for an earlier one, which is then written unfinished.
MAX_HELD = 256


def _check_layout(layout: Layout) -> Layout:
    if min(astuple(layout)) < 0 or layout.least < 1 or (layout.window_block and not layout.window):
        raise ValueError("no model has this layout")
    return layout


class LoggedSettings(BaseModel, frozen=True):
    """What a replay must know of the server. Each line has it, so that a log can be cut up."""

    format: Literal[1] = 1
    run: str
    block_size: Annotated[int, Field(gt=0, le=MAX_BLOCK_SIZE)]
    blocks: Annotated[int, Field(gt=0)]
    layout: Annotated[Layout, AfterValidator(_check_layout)]
    step_tokens: Annotated[int, Field(gt=0)]
    eviction_policy: EvictionPolicy
    tiered: bool
    caching: bool
    max_model_len: int
    sort_tools: bool
    default_chat_template_kwargs: str | None
    tool_call_parser: ToolParser | None
    reasoning_parser: ReasoningParser | None
    tokenizer_mode: TokenizerMode = Field("auto", exclude_if=lambda mode: mode == "auto")
    mm_processor_kwargs: str | None = Field(None, exclude_if=operator.not_)
    language_model_only: bool = Field(False, exclude_if=operator.not_)

    @classmethod
    def of(cls, engine: Engine, max_model_len: int) -> Self:
        config, from_config = engine.config, cls.model_fields.keys() - {"max_model_len"}
        from_config -= {"mm_processor_kwargs", "language_model_only"}
        overrides = config.processor_overrides
        return cls(
            run=uuid.uuid4().hex[:12],
            blocks=engine.scheduler.pool.capacity,
            layout=engine.runner.layout,
            step_tokens=engine.step_tokens,
            tiered=engine.tiers is not None,
            caching=config.enable_prefix_caching,
            max_model_len=max_model_len,
            mm_processor_kwargs=to_json(overrides) if overrides else None,
            language_model_only=not config.pictures_per_prompt,
            **{name: value for name, value in vars(config).items() if name in from_config},
        )


def request_fields(state: RequestState) -> dict[str, Any]:
    """The part of a line that is known once its request is admitted."""
    request = state.request
    url, body = request.own_raw_request
    fields = {
        "time": round(time.time(), 3),
        "url": url,
        "body": body,
        "prompt_tokens": len(request.chain.tokens),
        "cached_tokens": state.cached_tokens,
    }
    if adapter := request.options.adapter:
        fields["adapter"] = adapter.digest[:16]
    # A replay cannot derive the resume points of pins, warming and stored forks from the body.
    points = state.branches[0].sequence.resume_points
    high = (stop for stop in points if points[stop] is RetentionPriority.HIGH)
    resume_points = sorted(stop for stop in high if not stop % request.chain.block_size)
    return fields | {"resume_points": resume_points} if resume_points else fields


def replies(state: RequestState) -> dict[str, Any]:
    started = [branch.token_ids for branch in state.branches]
    return {"output_token_ids": started + [[]] * (state.request.params.n - len(started))}


class RequestLog(Observer):
    def __init__(self, path: Path, engine: Engine, max_model_len: int) -> None:
        try:
            self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
            size = os.fstat(self._file).st_size
            self._mid_line = size > 0 and os.pread(self._file, 1, size - 1) != b"\n"
        except OSError as error:
            raise InvalidValue(f"Cannot write --request-log {path}: {error.strerror}.") from error
        self._settings = LoggedSettings.of(engine, max_model_len).model_dump()
        self._lines: OrderedDict[RequestState, dict[str, Any]] = OrderedDict()
        self._ended: set[RequestState] = set()
        self._resets: Counter[str] = Counter()  # By realm.

    def on_admit(self, state: RequestState, restored: Counter[str]) -> None:
        realm = state.request.options.namespace.realm
        whose = {"tenant": realm[:16], "resets": self._resets[realm]}
        self._lines[state] = request_fields(state) | whose

    def on_sequence_end(self, state: RequestState, sequence: Sequence) -> None:
        if state in self._lines and not state.first_token_time:
            self._lines[state]["computed_tokens"] = sequence.computed

    def on_finish(self, state: RequestState, reason: str) -> None:
        if state in self._lines:
            self._ended.add(state)
        while self._lines:
            first = next(iter(self._lines))
            if first not in self._ended and len(self._ended) < MAX_HELD:
                break
            self._ended.discard(first)
            self._write(self._lines.pop(first) | replies(first))

    def on_cache_cleared(self, tenant: str | None, wholly: bool) -> None:
        self._resets[tenant or ""] += wholly

    def _write(self, line: dict[str, Any]) -> None:
        data = ("\n" * self._mid_line + to_json(line | {"reprise": self._settings}) + "\n").encode()
        try:
            while data:
                data = data[os.write(self._file, data) :]
        except OSError as error:
            if not self._mid_line:
                log.warning("Requests are left out of the request log: %s.", error.strerror)
        self._mid_line = bool(data)
