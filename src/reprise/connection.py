"""A small HTTP client, for the commands that talk to a running server."""

import json
from collections.abc import Iterator
from contextlib import suppress
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

from reprise.errors import InvalidValue

_TIMEOUT_SECONDS = 3600  # A long prompt on a small machine.


class Connection:
    def __init__(self, url: str, api_key: str | None, timeout: float = _TIMEOUT_SECONDS) -> None:
        if not url.startswith(("http://", "https://")):
            raise InvalidValue(f"The URL {url!r} must start with http:// or https://.")
        self._timeout = timeout
        self._url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def json(self, path: str, body: dict[str, Any] | None = None) -> Any:
        answer = b"".join(self.lines(path, body))
        try:
            return json.loads(answer)
        except ValueError as error:
            raise InvalidValue(f"{self._url}{path} does not answer in JSON.") from error

    def lines(self, path: str, body: dict[str, Any] | None = None) -> Iterator[bytes]:
        url, data = self._url + path, None if body is None else json.dumps(body).encode()
        try:
            with urlopen(Request(url, data, self._headers), timeout=self._timeout) as response:
                yield from response
        except HTTPError as error:
            detail = error.read(1000).decode(errors="replace")
            with suppress(ValueError, LookupError, TypeError):
                detail = json.loads(detail)["error"]["message"]
            hint = " Give the key with --api-key." if error.code == 401 else ""
            raise InvalidValue(f"{url} answered {error.code}: {detail!r}{hint}") from error
        except (OSError, HTTPException, ValueError) as error:
            cause = error.reason if isinstance(error, URLError) else error
            raise InvalidValue(
                f"Cannot reach {url}: {getattr(cause, 'strerror', None) or cause}. "
                "Is the server running? Start it, or give its URL."
            ) from error
