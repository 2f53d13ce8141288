"""How each HTTP request ended: a line in the log, and a count by route and status."""

import json
import logging
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from prometheus_client.core import CounterMetricFamily, Metric
from starlette.datastructures import Headers, MutableHeaders
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from reprise.insight.reports.wording import visible
from reprise.server.http.errors import HUNG_UP, STREAM_FAILURE
from reprise.server.settings import ServerSettings

log = logging.getLogger(__name__)
_ID_HEADER = "x-request-id"


@dataclass
class HttpCounts:
    """In a fleet they are the gateway's."""

    responses: Counter[tuple[str, int]] = field(default_factory=Counter)  # By route and status.
    rejections: Counter[str] = field(default_factory=Counter)  # By the limit that was reached.
    pooled: Counter[tuple[str, str]] = field(
        default_factory=Counter
    )  # Tokens, by model and source.

    def metrics(self, model_name: str) -> Iterator[Metric]:
        text, labels = "Requests that a queue's limit turned away.", ["model_name", "reason"]
        rejections = CounterMetricFamily("vllm:admission_rejections", text, labels=labels)
        for reason in ("max_num_queued_reqs", "max_num_queued_tokens"):
            rejections.add_metric([model_name, reason], self.rejections[reason])
        yield rejections
        text = "HTTP requests that have ended. A stream that failed counts by its error's status."
        labels = ["model_name", "route", "status"]
        responses = CounterMetricFamily("reprise:http_requests", text, labels=labels)
        for (route, status), count in list(self.responses.items()):
            responses.add_metric([model_name, route, str(status)], count)
        yield responses
        text, labels = "Tokens of the texts that were embedded or scored.", ["model_name", "source"]
        pooled = CounterMetricFamily("reprise:pooled_tokens", text, labels=labels)
        for own, count in list(self.pooled.items()):
            pooled.add_metric(own, count)
        yield pooled


class OutcomeMiddleware:
    def __init__(
        self, app: ASGIApp, settings: ServerSettings, counts: HttpCounts, routes: Sequence[Route]
    ) -> None:
        self._app, self._counts, self._routes = app, counts, routes
        self._logs_access = not settings.disable_uvicorn_access_log
        self._unlogged = {
            own.strip() for own in settings.disable_access_log_for_endpoints.split(",")
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request_id = visible(Headers(scope=scope).get(_ID_HEADER, ""))[:128] or uuid.uuid4().hex
        start, status, cause = time.monotonic(), HUNG_UP, ""

        async def noting(message: Message) -> None:
            nonlocal status, cause
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)[_ID_HEADER] = request_id
            elif status >= 400:
                cause = _error_message(message.get("body", b""))
            await send(message)

        try:
            await self._app(scope, receive, noting)
        except Exception as error:  # Uvicorn logs the traceback.
            status, cause = 500, type(error).__name__
            raise
        finally:
            status, cause = scope.get(STREAM_FAILURE, (status, cause))
            self._note(scope, request_id, status, cause, time.monotonic() - start)

    def _note(self, scope: Scope, request_id: str, status: int, cause: str, seconds: float) -> None:
        self._counts.responses[self._route(scope), status] += 1
        is_failure = status >= 400 and status != HUNG_UP
        if is_failure or (self._logs_access and scope["path"] not in self._unlogged):
            client = (scope.get("client") or "-")[0]
            line = f"{client} {scope['method']} {scope['path']:.200} {status}"
            line += f" in {1000 * seconds:.0f} ms, id {request_id}" + (cause and f": {cause:.400}")
            log.log(logging.WARNING if is_failure else logging.INFO, "%s", visible(line))

    def _route(self, scope: Scope) -> str:
        """Its pattern and not the path, so that no client can add labels without limit."""
        # A request that is turned away at the door has not been routed.
        fitting = (route for route in self._routes if route.path_regex.match(scope["path"]))
        route = scope.get("route") or next(fitting, None)
        return route.path if route else "none"


def _error_message(body: bytes) -> str:
    if not body.startswith(b"{"):  # The refusals of the CORS middleware are plain text.
        return body.decode(errors="replace")
    error = json.loads(body)["error"]
    return str(error["message"] if isinstance(error, dict) else error)
