"""A hit rate over a window, from the Prometheus counters of Reprise or vLLM."""

from collections import Counter, deque
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from reprise.errors import InvalidValue

# Each counter's names, the newest first. Some releases of vLLM export both.
_COUNTERS = {
    "queries": ("vllm:prefix_cache_queries", "vllm:gpu_prefix_cache_queries"),
    "hits": ("vllm:prefix_cache_hits", "vllm:gpu_prefix_cache_hits"),
    "external": ("vllm:external_prefix_cache_hits",),
}
_Labels = frozenset[tuple[str, str]]


class Scrape(NamedTuple):
    engines: dict[_Labels, Counter[str]]
    started: float | None
    running: int
    waiting: int


def read_scrape(text: str) -> Scrape:
    series: dict[str, dict[_Labels, float]] = {}
    try:
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                own = series.setdefault(sample.name.removesuffix("_total"), {})
                own[frozenset(sample.labels.items())] = sample.value
    except ValueError as error:
        raise InvalidValue("Its /metrics is not in Prometheus's format.") from error
    engines: dict[_Labels, Counter[str]] = {}
    for counter, names in _COUNTERS.items():
        for labels, value in next((series[name] for name in names if name in series), {}).items():
            engines.setdefault(labels, Counter())[counter] = int(value)
    if not engines:
        raise InvalidValue(
            "Its /metrics has no vllm:prefix_cache_queries_total. Is it Reprise, or vLLM with "
            "statistics on?"
        )
    running, waiting = (
        int(sum(series.get(f"vllm:num_requests_{state}", {}).values()))
        for state in ("running", "waiting")
    )
    started = max(series.get("process_start_time_seconds", {}).values(), default=None)
    return Scrape(engines, started, running, waiting)


class Window:
    """Adds up the counters' increases. After a restart, a counter's whole value is its increase."""

    def __init__(self, seconds: float, first: Scrape) -> None:
        self.last = first
        self._seconds = seconds
        self._increases: deque[tuple[float, Counter[str]]] = deque()

    @property
    def recent(self) -> Counter[str]:
        return sum((increase for _, increase in self._increases), Counter())

    @property
    def lifetime(self) -> Counter[str]:
        return sum(self.last.engines.values(), Counter())

    def add(self, now: float, scrape: Scrape) -> bool:
        """Returns whether any counter was reset."""
        increase, any_reset = Counter[str](), False
        for labels, counts in scrape.engines.items():
            before = self.last.engines.get(labels, Counter())
            reset = scrape.started != self.last.started or not counts >= before
            increase += counts if reset else counts - before
            any_reset |= reset
        self.last = scrape
        self._increases.append((now, increase))
        while self._increases[0][0] <= now - self._seconds:
            self._increases.popleft()
        return any_reset
