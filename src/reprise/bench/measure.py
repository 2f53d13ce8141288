"""Running a workload, and summarizing its timings."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from reprise.bench.client import Client, Timing
from reprise.bench.workloads import Conversation, Workload


@dataclass
class Measurement:
    """All rounds of one workload on one server."""

    timings: list[Timing] = field(default_factory=list)
    seconds: float = 0

    def run(self, client: Client, workload: Workload, output_tokens: int) -> None:
        def converse(conversation: Conversation) -> None:
            messages = [{"role": "system", "content": conversation.system}]
            for question in conversation.questions:
                messages.append({"role": "user", "content": question})
                timing = client.ask(messages, output_tokens)
                messages.append({"role": "assistant", "content": timing.text})
                self.timings.append(timing)

        start = time.perf_counter()
        with ThreadPoolExecutor(workload.concurrency) as pool:
            list(pool.map(converse, workload.conversations))
        self.seconds += time.perf_counter() - start

    def summary(self) -> dict[str, Any]:
        timings = self.timings
        latencies = [1000 * timing.first_token_seconds for timing in timings]
        # Some servers omit cached_tokens when it is zero, and some never report it.
        cached = [timing.cached_tokens for timing in timings if timing.cached_tokens is not None]
        return {
            "requests": len(timings),
            "first_token_ms": {f"p{p}": float(np.percentile(latencies, p)) for p in (50, 90, 99)},
            "output_tokens_per_s": sum(timing.output_tokens for timing in timings) / self.seconds,
            "requests_per_s": len(timings) / self.seconds,
            "hit_rate": sum(cached) / sum(t.prompt_tokens for t in timings) if cached else None,
        }
