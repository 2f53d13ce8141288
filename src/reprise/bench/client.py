"""Timing one request."""

import json
import time
from typing import NamedTuple

from reprise.connection import Connection
from reprise.errors import InvalidValue


class Timing(NamedTuple):
    text: str
    first_token_seconds: float
    seconds: float
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None  # None if the server does not report it.


class Client:
    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        self._url, self._connection = url, Connection(url, api_key)
        try:
            self._model = model or self._connection.json("/v1/models")["data"][0]["id"]
        except (LookupError, TypeError) as error:
            raise InvalidValue(f"{url} lists no models. Is it OpenAI-compatible?") from error

    def ask(self, prompt: str | list[dict[str, str]], max_tokens: int) -> Timing:
        """Stream a greedy completion of a text, or a chat reply to a list of messages."""
        is_text = isinstance(prompt, str)
        route = "/v1/completions" if is_text else "/v1/chat/completions"
        body = {
            "model": self._model,
            "prompt" if is_text else "messages": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        text, usage, first, start = "", None, None, time.perf_counter()
        for line in self._connection.lines(route, body):
            data = line.removeprefix(b"data:").strip()
            if not data.startswith(b"{"):
                continue
            chunk = json.loads(data)
            if "error" in chunk:
                raise InvalidValue(f"{self._url} failed in mid-answer: {chunk['error']!r}")
            usage = chunk.get("usage") or usage
            for choice in chunk.get("choices") or ():
                delta = choice.get("delta") or {"content": choice.get("text")}
                text += delta.get("content") or ""
                has_output = any(value for name, value in delta.items() if name != "role")
                if first is None and (has_output or choice.get("finish_reason")):
                    first = time.perf_counter() - start
        if first is None or usage is None:
            raise InvalidValue(f"{self._url} must stream its answer and end it with the usage.")
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        counts = usage["prompt_tokens"], usage["completion_tokens"], cached
        return Timing(text, first, time.perf_counter() - start, *counts)
