"""Timing one request."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from reprise.errors import InvalidValue

_TIMEOUT_SECONDS = 600


@dataclass(frozen=True, slots=True)
class Timing:
    text: str
    first_token_seconds: float
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None  # If the server says.


class Client:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        try:
            self._model = json.loads(b"".join(self._lines("models")))["data"][0]["id"]
        except (json.JSONDecodeError, LookupError, TypeError) as error:
            raise InvalidValue(f"{url} lists no models. Is it OpenAI-compatible?") from error

    def chat(self, messages: list[dict[str, str]], max_tokens: int) -> Timing:
        body = {
            "model": self._model,
            "messages": messages,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        text, usage, first, start = "", None, None, time.perf_counter()
        for line in self._lines("chat/completions", body):
            data = line.removeprefix(b"data:").strip()
            if not data.startswith(b"{"):
                continue
            chunk = json.loads(data)
            if "error" in chunk:
                raise InvalidValue(f"{self._url} failed in mid-answer: {chunk['error']!r}")
            usage = chunk.get("usage") or usage
            for choice in chunk.get("choices") or ():
                delta = choice.get("delta") or {}
                text += delta.get("content") or ""
                said = any(value for name, value in delta.items() if name != "role")
                if first is None and (said or choice.get("finish_reason")):
                    first = time.perf_counter() - start
        if first is None or usage is None:
            raise InvalidValue(f"{self._url} must stream its answer and end it with the usage.")
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        return Timing(text, first, usage["prompt_tokens"], usage["completion_tokens"], cached)

    def _lines(self, route: str, body: dict[str, Any] | None = None) -> Iterator[bytes]:
        url, data = f"{self._url}/v1/{route}", json.dumps(body).encode() if body else None
        try:
            with urlopen(Request(url, data, self._headers), timeout=_TIMEOUT_SECONDS) as response:
                yield from response
        except HTTPError as error:
            detail = error.read(500).decode(errors="replace")
            raise InvalidValue(f"{url} answered {error.code}: {detail!r}") from error
        except (OSError, HTTPException) as error:
            raise InvalidValue(f"Cannot reach {url}: {error}. Is the server running?") from error
