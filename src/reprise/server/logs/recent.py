"""Each tenant's latest requests, kept in memory as lines of a request log."""

import pickle
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from io import BytesIO
from typing import Any, NamedTuple

from reprise.engine.branch import RequestState
from reprise.engine.engine import Engine
from reprise.engine.observer import Observer
from reprise.server.http.json_io import to_json
from reprise.server.logs.writer import LoggedSettings, replies, request_fields

MAX_LINES, MAX_BYTES = 200, 8 << 20  # For each tenant.
# A body may be padded with fields that never reach the prompt. Such a one is not worth copying.
_BODY_BYTES, _BYTES_PER_TOKEN = 64 << 10, 32


class Line(NamedTuple):
    root: bytes  # Of its realm and salt, whatever its adapter.
    time: float
    pickled: bytes  # Quicker to write than JSON, and its size in memory is known.


class Lines:
    """The latest that fit within both limits."""

    def __init__(self) -> None:
        self._lines: deque[Line] = deque()
        self._bytes = 0

    def add(self, line: Line) -> None:
        self._lines.append(line)
        self._bytes += len(line.pickled)
        while len(self._lines) > MAX_LINES or self._bytes > MAX_BYTES:
            self._bytes -= len(self._lines.popleft().pickled)

    @property
    def roots(self) -> set[bytes]:
        return {line.root for line in self._lines}

    def of(self, root: bytes, since: float) -> list[Line]:
        return [line for line in self._lines if line.root == root and line.time >= since]


class RecentRequests(Observer):
    """Tenants stay apart here, even where they share a cache."""

    def __init__(self, engine: Engine, max_model_len: int) -> None:
        self.lines: defaultdict[str, Lines] = defaultdict(Lines)
        self._settings = LoggedSettings.of(engine, max_model_len).model_dump()

    def on_finish(self, state: RequestState, reason: str) -> None:
        # It no longer writes the cache if its prefix was dropped while it ran.
        if not (state.first_token_time and state.branches[0].sequence.writes_cache):
            return
        request, fields = state.request, request_fields(state) | replies(state)
        tokens = len(request.chain.tokens) + sum(len(own.token_ids) for own in state.branches)
        with suppress(OverflowError):
            pickle.dump(fields, file := _BoundedFile(_BODY_BYTES + _BYTES_PER_TOKEN * tokens))
            root = request.options.namespace._replace(adapter=None).root
            line = Line(root, fields["time"], file.getvalue())
            self.lines[request.options.tenant].add(line)

    def on_cache_cleared(self, tenant: str | None, wholly: bool) -> None:
        """Text that is dropped from the cache must not be shown again."""
        for name in list(self.lines) if tenant is None else [tenant]:
            self.lines.pop(name, None)

    def as_log(self, lines: Iterable[Line]) -> bytes:
        """What `--request-log` would have written for them. Any thread may call this."""
        shared: dict[str, Any] = {"tenant": "", "resets": 0, "reprise": self._settings}
        return "\n".join(to_json(pickle.loads(line.pickled) | shared) for line in lines).encode()


class _BoundedFile(BytesIO):
    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > self._limit:
            raise OverflowError
        return super().write(data)
