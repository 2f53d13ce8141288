"""Timing one request."""

import json
import time
from dataclasses import dataclass

from reprise.connection import Connection
from reprise.errors import InvalidValue


@dataclass(frozen=True, slots=True)
class Timing:
    text: str
    first_token_seconds: float
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None  # If the server says.


class Client:
    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        self._url = url
        self._connection = Connection(url, api_key)
        try:
            self._model = model or self._connection.json("/v1/models")["data"][0]["id"]
        except (LookupError, TypeError) as error:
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
        for line in self._connection.lines("/v1/chat/completions", body):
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
