"""`reprise top`"""

import time
from collections import Counter
from itertools import count as forever
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from reprise.errors import InvalidValue
from reprise.validation import parse_duration, require_integer, require_number

if TYPE_CHECKING:
    from reprise.insight.live.counters import Window

_ROW = "{:8}  {:>8}  {:>13}  {:>13}  {:>11}  {:>7}  {:>7}  {}"
_HEADINGS = "Time", "Hit rate", "Hit tokens", "Prompt tokens", "Since start", "Running", "Waiting"
_TIMEOUT_SECONDS = 10


def top(
    url: str = "http://127.0.0.1:8000",
    *,
    window: str = "1m",
    interval: float = 2,
    count: int | None = None,
    api_key: Annotated[str | None, Parameter(env_var="VLLM_API_KEY")] = None,
) -> None:
    """Watch the recent hit rate of Reprise, or of any vLLM server.

    Args:
        url: The running server's address.
        window: How far back the rate looks, such as 30s or 5m.
        interval: Seconds between two lines.
        count: Stop after so many lines.
        api_key: For a proxy that guards /metrics.
    """
    from reprise.connection import Connection
    from reprise.insight.live.counters import Scrape, Window, read_scrape

    seconds = parse_duration("window", window)
    require_number("interval", interval, 0.01, 86400)
    require_integer("count", 1 if count is None else count, 1)
    connection = Connection(url.rstrip("/").removesuffix("/metrics"), api_key, _TIMEOUT_SECONDS)

    def scrape() -> Scrape:
        return read_scrape(b"".join(connection.lines("/metrics")).decode(errors="replace"))

    recent = Window(seconds, scrape())
    print(_ROW.format(*_HEADINGS, "").rstrip(), flush=True)
    for _ in range(count) if count else forever():
        time.sleep(interval)
        try:
            line = _row(recent, was_reset=recent.add(time.monotonic(), scrape()))
        except InvalidValue as error:
            line = f"{time.strftime('%H:%M:%S')}  {error}"
        print(line, flush=True)


def _row(window: "Window", was_reset: bool) -> str:
    recent, last = window.recent, window.last
    tokens = f"{recent['hits'] + recent['external']:,}", f"{recent['queries']:,}"
    figures = _rate(recent), *tokens, _rate(window.lifetime), last.running, last.waiting
    remark = "The counters were reset." if was_reset else ""
    return _ROW.format(time.strftime("%H:%M:%S"), *figures, remark).rstrip()


def _rate(counts: Counter[str]) -> str:
    hits = counts["hits"] + counts["external"]
    return f"{hits / counts['queries']:.1%}" if counts["queries"] else "-"
