"""Authentication, the origin check and the queue's limit. All start before a body is read."""

import hashlib
import hmac
import ipaddress
import logging
import resource
from collections import Counter
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from reprise.server.http.errors import error_response
from reprise.server.http.threads import current_share, thread_shares
from reprise.server.service import BaseService
from reprise.server.settings import ServerSettings

log = logging.getLogger(__name__)
OPEN_PATHS = ("/health", "/ping", "/metrics", "/dashboard", "/dashboard/")
MAX_QUEUED_BYTES = 256 << 20  # Of one key's bodies that run or wait, as sent and as parsed.
_OWN_FILES = 128  # For the model, the tiers and connections that only probe.
_UNQUEUED_PATHS = ("/reset_prefix_cache", "/dashboard/data")


class AccessMiddleware:
    """Puts `tenant` and `enqueue` in `request.state`, and gives it its share of the threads."""

    def __init__(self, app: ASGIApp, service: BaseService) -> None:
        self._app = app
        self._settings = settings = service.settings
        self._load = service.load
        self._rejections = service.http_counts.rejections
        self._keys = tenants(settings)
        self._origins = allowed_origins(settings)
        self._hosts = {_hostname(origin) for origin in self._origins}
        self._in_flight: Counter[str] = Counter()
        self._queued_bytes: Counter[str] = Counter()
        self._shares = thread_shares(len(self._keys))
        self._limit = _queue_limit(settings, len(self._keys))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            tenant = self._admit(scope)
        except HTTPException as error:
            response = error_response(scope["path"], error.status_code, error.detail, error.headers)
            return await response(scope, receive, send)
        # `enqueue` must not refer to the scope, or the body would stay until a collection.
        held, is_queued = 0, _is_queued(scope)

        def hold(size: int) -> None:
            nonlocal held
            held += size
            self._queued_bytes[tenant] += size
            if size and self._queued_bytes[tenant] > MAX_QUEUED_BYTES:
                raise self._full("max_num_queued_tokens", f"{MAX_QUEUED_BYTES >> 20} MiB")

        def enqueue(parsed_bytes: int) -> None:
            """Requests that came in beside this one may have brought many prompts each."""
            hold(parsed_bytes)
            if is_queued:
                self._require_room(self._load(tenant))

        async def receive_within_limit() -> Message:
            message = await receive()
            hold(len(message.get("body", b"")))
            return message

        scope["state"] = {"tenant": tenant, "enqueue": enqueue}
        current_share.set(self._shares[tenant])
        self._in_flight[tenant] += is_queued
        try:
            return await self._app(scope, receive_within_limit, send)
        finally:
            self._in_flight[tenant] -= is_queued
            self._queued_bytes[tenant] -= held

    def _admit(self, scope: Scope) -> str:
        headers, tenant = Headers(scope=scope), ""
        if not self._keys:
            self._check_origin(headers)
        elif scope["path"] not in OPEN_PATHS:
            tenant = self._authenticate(headers)
        if _is_queued(scope):  # One request may bring many prompts.
            self._require_room(max(self._in_flight[tenant], self._load(tenant)))
        return tenant

    def _require_room(self, queued: int) -> None:
        if queued >= self._limit:
            raise self._full("max_num_queued_reqs", f"{self._limit} requests")

    def _full(self, reason: str, limit: str) -> HTTPException:
        self._rejections[reason] += 1
        message = f"The queue is full, at {limit}. Try again shortly."
        return HTTPException(503, message, {"Retry-After": "1", "Connection": "close"})

    def _authenticate(self, headers: Headers) -> str:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        digests = [_digest(key.encode("latin-1")) for key in offered]
        known = [key for given in digests for key in self._keys if hmac.compare_digest(given, key)]
        if not known:
            message = "The API key is missing or wrong. Send it as a Bearer token, or in x-api-key."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        return known[0]

    def _check_origin(self, headers: Headers) -> None:
        """Any web page can post to a local port, and DNS rebinding can hide its origin."""
        if "*" in self._origins:
            return
        host, origin = headers.get("host", ""), headers.get("origin")
        name = _hostname(f"//{host}")
        if host and _is_local(self._settings.host) and not (_is_local(name) or name in self._hosts):
            refused = f"http://{host}"
        elif origin and origin not in self._origins and origin.partition("://")[2] != host:
            refused = origin
        else:
            return
        raise HTTPException(
            403,
            f"This server has no API key, so it refuses {refused:.100}. Restart it with that in "
            "--allowed-origins.",
        )


def tenants(settings: ServerSettings) -> list[str]:
    """A tenant's name is a digest of its API key, so the key is never stored."""
    return [_digest(key.encode(errors="surrogateescape")) for key in settings.api_key]


def allowed_origins(settings: ServerSettings) -> list[str]:
    """In the form in which browsers send them."""
    return [origin.lower().rstrip("/") for origin in settings.allowed_origins]


def _queue_limit(settings: ServerSettings, keys: int) -> int:
    """A connection takes a file descriptor, and one key must not be able to take them all."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    fitting = max(1, (files - _OWN_FILES) // min(max(1, keys), 2))
    if files == resource.RLIM_INFINITY or fitting >= settings.max_num_queued_reqs:
        return settings.max_num_queued_reqs
    log.warning("Only %d files may be open, so a key may queue only %d requests.", files, fitting)
    return fitting


def _is_queued(scope: Scope) -> bool:
    return bool(scope["method"] == "POST" and scope["path"] not in _UNQUEUED_PATHS)


def _digest(key: bytes) -> str:
    return hashlib.sha256(b"reprise tenant " + key).hexdigest()


def _hostname(url: str) -> str:
    with suppress(ValueError):
        return urlsplit(url).hostname or ""
    return ""


def _is_local(name: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost" or name.endswith(".localhost")
