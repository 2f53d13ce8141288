"""The figures that are reported of a log."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from reprise.insight.analysis.findings import FixSearch
from reprise.insight.analysis.sizing import LruCurve

_MAX_PERIODS = 40
_MAX_SIZES = 12
_BLOCK_SIZES = (1, 16, 32, 64, 128, 256, 512, 1024)


class Period(NamedTuple):
    first_request: int  # From 1.
    requests: int
    time: float | None
    hit_rate: float


class Size(NamedTuple):
    tokens: int
    gigabytes: float | None
    hit_rate: float


class Analysis:
    def __init__(self, search: FixSearch, bad_lines: Mapping[str, Sequence[int]], notes: list[str]):
        self.replay = replay = search.original
        self.findings, self.fixed_rate = search.findings, search.fixed.hit_rate
        self.bad_lines, self.notes = bad_lines, notes
        self.requests = len(replay.prompt)
        # Running totals.
        self._prompt = np.cumsum([0, *replay.prompt])
        self._hit = np.cumsum([0, *replay.hit])
        self.prompt_tokens, self.hit_tokens = int(self._prompt[-1]), int(self._hit[-1])
        self.hit_rate = replay.hit_rate

    @cached_property
    def cold_requests(self) -> int:
        """The cold start ends once 2% of the log hits at 90% of the rate of its second half."""
        half, span = self.requests // 2, max(1, self.requests // 50)
        warm = 0.9 * self.rate(half, self.requests)
        return next((n for n in range(1, half) if self.rate(n, n + span) >= warm), max(1, half))

    @property
    def warm_rate(self) -> float:
        return self.rate(self.cold_requests, self.requests)

    def rate(self, start: int, stop: int) -> float:
        prompt = self._prompt[stop] - self._prompt[start]
        return float((self._hit[stop] - self._hit[start]) / max(1, prompt))

    @cached_property
    def periods(self) -> list[Period]:
        count = min(_MAX_PERIODS, self.requests)
        edges = pairwise(self.requests * n // count for n in range(count + 1))
        log = self.replay.log
        return [Period(a + 1, b - a, log[a].time, self.rate(a, b)) for a, b in edges]

    @cached_property
    def sizes(self) -> list[Size]:
        """Under LRU. They double, from the longest prompt's size to one that loses nothing."""
        cache, curve = self.replay.cache, LruCurve(self.replay)
        longest = -(-max(self.replay.prompt) // cache.block_size)
        last = math.ceil(math.log2(max(curve.blocks_for(1), 2 * longest)))
        first = max(math.ceil(math.log2(longest)), last - _MAX_SIZES + 1)
        return [
            Size(n * cache.block_size, cache.gigabytes(n), curve.hit_tokens(n) / self.prompt_tokens)
            for n in (2**power for power in range(first, last + 1))
        ]

    @cached_property
    def block_sizes(self) -> dict[int, float]:
        """The rate of a cache that never evicts, and whose hits end at a block."""
        seen = np.array(self.replay.seen)
        sizes = sorted({*_BLOCK_SIZES, self.replay.cache.block_size})
        return {size: int((seen - seen % size).sum()) / self.prompt_tokens for size in sizes}

    def as_json(self, per_request: bool) -> dict[str, Any]:
        replay = self.replay
        faults = [(line, why) for why, lines in self.bad_lines.items() for line in lines]
        report = {
            "requests": self.requests,
            "prompt_tokens": self.prompt_tokens,
            "hit_tokens": self.hit_tokens,
            "hit_rate": self.hit_rate,
            "hit_rate_if_all_fixed": self.fixed_rate,
            "cold_start_requests": self.cold_requests,
            "hit_rate_after_cold_start": self.warm_rate,
            "findings": [
                {name: value for name, value in asdict(finding).items() if name != "numbers"}
                | {"places": [place._asdict() for place in finding.places]}
                for finding in self.findings
            ],
            "over_time": [period._asdict() for period in self.periods],
            "by_cache_size": [size._asdict() for size in self.sizes],
            "by_block_size": [
                {"block_size": n, "hit_rate": r} for n, r in self.block_sizes.items()
            ],
            "bad_lines": [{"line": line, "reason": why} for line, why in sorted(faults)],
            "notes": self.notes,
        }
        if per_request:
            report["per_request"] = [
                {"line": entry.line, "prompt_tokens": prompt, "hit_tokens": hit}
                for entry, prompt, hit in zip(replay.log, replay.prompt, replay.hit, strict=True)
            ]
        return report
