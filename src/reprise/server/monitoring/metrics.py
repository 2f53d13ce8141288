"""Prometheus metrics, under vLLM's names and labels."""

import time
from collections.abc import Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from reprise.engine.branch import RequestState
from reprise.engine.engine import Engine
from reprise.engine.observer import Observer, StepResult
from reprise.insight.live.tracker import MissTracker
from reprise.server.monitoring.outcomes import HttpCounts
from reprise.tiers.tier import Tier

_SECONDS = [step * 10**power / 1000 for power in range(7) for step in (1, 2.5, 5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "inter_token_latency_seconds": "Between two tokens of an answer.",
    "e2e_request_latency_seconds": "From a request's arrival to its last token.",
    "request_queue_time_seconds": "From a request's arrival to its admission.",
    "request_prefill_time_seconds": "From a request's admission to its first token.",
    "request_decode_time_seconds": "From a request's first token to its last.",
    "request_inference_time_seconds": "From a request's admission to its last token.",
    "request_time_per_output_token_seconds": "A request's mean time between tokens.",
    "request_prompt_tokens": "Tokens in a prompt.",
    "request_generation_tokens": "Tokens in all of a request's answers.",
    "request_max_num_generation_tokens": "Tokens in a request's longest answer.",
    "request_prefill_kv_computed_tokens": "Tokens of a prompt that were not cached.",
    "iteration_tokens_total": "Prompt tokens computed in a step, and tokens generated.",
    "request_params_max_tokens": "The most tokens that a request's answer could have had.",
    "request_params_n": "Answers that a request asked for.",
    "request_num_preemptions": "Times that a request was preempted.",
}
_OWN_BUCKETS = {
    "request_params_n": [1, 2, 5, 10, 20],
    "request_num_preemptions": [1, 2, 3, 4, 5, 10, 20],
}


class Metrics(Collector, Observer):
    """Counters and gauges are read from the engine when asked for, so they cannot drift from it."""

    def __init__(
        self, engine: Engine, miss_tracker: MissTracker, model_name: str, max_model_len: int
    ) -> None:
        self.http = HttpCounts()
        self._max_model_len = max_model_len
        self._miss_tracker = miss_tracker
        self.registry = CollectorRegistry()
        self._engine = engine
        self._labels = {"model_name": model_name, "engine": "0"}
        self._histograms = {
            name: Histogram(
                f"vllm:{name}",
                text,
                self._labels,
                buckets=_OWN_BUCKETS.get(name, _SECONDS if name.endswith("seconds") else _TOKENS),
                registry=self.registry,
            ).labels(**self._labels)
            for name, text in _HISTOGRAMS.items()
        }
        finished = Counter(
            "vllm:request_success",
            "Requests that have ended, by their first answer's reason.",
            [*self._labels, "finished_reason"],
            registry=self.registry,
        )
        self._finished = {
            reason: finished.labels(**self._labels, finished_reason=reason)
            for reason in ("stop", "length", "abort", "error")
        }
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def on_step(self, step: StepResult) -> None:
        first_tokens = sum(delta.prefill is not None for delta in step.deltas)
        self._histograms["iteration_tokens_total"].observe(step.num_tokens + first_tokens)
        observe = self._histograms["inter_token_latency_seconds"].observe
        for delta in step.deltas:
            if delta.latency is not None:
                observe(delta.latency)

    def on_first_token(self, state: RequestState) -> None:
        seconds = state.first_token_time - state.request.arrival_time
        self._histograms["time_to_first_token_seconds"].observe(seconds)

    def on_finish(self, state: RequestState, reason: str) -> None:
        self._finished[reason].inc()
        if reason in ("abort", "error"):
            return
        arrival, prompt = state.request.arrival_time, len(state.request.chain.tokens)
        end = max(branch.last_token_time for branch in state.branches)
        lengths = [len(branch.token_ids) for branch in state.branches]
        decoding = end - state.first_token_time
        for name, value in {
            "e2e_request_latency_seconds": end - arrival,
            "request_queue_time_seconds": state.scheduled_time - arrival,
            "request_prefill_time_seconds": state.first_token_time - state.scheduled_time,
            "request_decode_time_seconds": decoding,
            "request_inference_time_seconds": end - state.scheduled_time,
            "request_params_max_tokens": state.request.max_tokens,
            "request_params_n": state.request.params.n,
            "request_num_preemptions": sum(own.sequence.preemptions for own in state.branches),
            "request_time_per_output_token_seconds": decoding / max(1, max(lengths) - 1),
            "request_prompt_tokens": prompt,
            "request_generation_tokens": sum(lengths),
            "request_max_num_generation_tokens": max(lengths),
            "request_prefill_kv_computed_tokens": prompt - state.cached_tokens,
        }.items():
            self._histograms[name].observe(value)

    def collect(self) -> Iterator[Metric]:
        yield from self._counters()
        yield from self.http.metrics(self._labels["model_name"])
        yield from self._draft_counters()
        yield from self._gauges()
        yield from self._tier_metrics()

    def _counters(self) -> Iterator[Metric]:
        counts = self._engine.counts
        beyond = counts.queried - counts.hit if self._engine.tiers else 0
        restored = counts.restored.total()
        for name, text, total in (
            ("prefix_cache_queries", "Prompt tokens looked up in the cache.", counts.queried),
            ("prefix_cache_hits", "Prompt tokens found in the cache.", counts.hit),
            ("external_prefix_cache_queries", "Prompt tokens looked up beyond the pool.", beyond),
            ("external_prefix_cache_hits", "Prompt tokens found beyond the pool.", restored),
            ("prompt_tokens", "Prompt tokens, cached or not.", counts.prompt),
            ("prompt_tokens_cached", "Prompt tokens that were not computed.", counts.reused),
            ("generation_tokens", "Tokens generated.", counts.generated),
            ("num_preemptions", "Preempted sequences.", self._engine.scheduler.preemptions),
        ):
            yield self._counter(name, text, total)
        text = "Prompt tokens by where their keys and values came from."
        sources = {
            "local_compute": counts.prompt - counts.reused,
            "local_cache_hit": counts.hit,
            "external_kv_transfer": restored,
        }
        yield self._counter_by("vllm:prompt_tokens_by_source", text, "source", sources)
        sources = {
            "device": counts.hit,
            "host": counts.restored["host"],
            "disk": counts.restored["disk"],
            "external_unspecified": counts.restored["valkey"],
        }
        yield self._counter_by("vllm:prompt_tokens_cached_by_source", text, "source", sources)
        turns, text = self._engine.next_turns, "Tokens computed while idle, for a turn yet to come."
        ahead = CounterMetricFamily("reprise:next_turn_tokens", text, labels=list(self._labels))
        ahead.add_metric(list(self._labels.values()), turns.computed if turns else 0)
        yield ahead
        text = "Prompt tokens that were computed, by why."
        yield self._counter_by("reprise:missed_tokens", text, "reason", self._miss_tracker.missed)

    def _tier_metrics(self) -> Iterator[Metric]:
        engine, pool = self._engine, self._engine.scheduler.pool
        tiers = {tier.name: tier for tier in engine.tiers or ()}
        hits = {"memory": engine.counts.hit} | {n: engine.counts.restored[n] for n in tiers}
        evicted = {"memory": pool.evictions} | _each(tiers, "evicted")
        for name, text, totals in (
            ("hit_tokens", "Prompt tokens reused.", hits),
            ("evicted_blocks", "Blocks evicted to make room.", evicted),
            ("written_blocks", "Blocks handed to the store.", _each(tiers, "written")),
            ("damaged", "Entries or files that were found damaged.", _each(tiers, "damaged")),
            ("errors", "Reads and writes that failed.", _each(tiers, "errors")),
        ):
            yield self._counter_by(f"reprise:tier_{name}", text, "tier", totals)
        gauge = partial(_gauge, labels=self._labels)
        yield gauge("reprise:cached_blocks", "Blocks of the pool that are cached.", pool.cached)
        yield gauge("reprise:pinned_blocks", "Blocks that are pinned.", pool.pinned)
        if disk := engine.tiers and engine.tiers.disk:
            yield gauge("reprise:disk_bytes", "The size of the cache folder's file.", disk.size)

    def _draft_counters(self) -> Iterator[Metric]:
        counts = self._engine.draft_counts
        if not counts.accepted:
            return
        yield self._counter("spec_decode_num_drafts", "Drafts checked.", counts.drafts)
        yield self._counter("spec_decode_num_draft_tokens", "Draft tokens checked.", counts.tokens)
        text = "Draft tokens that were right."
        yield self._counter("spec_decode_num_accepted_tokens", text, sum(counts.accepted))
        totals = {str(position): total for position, total in enumerate(counts.accepted)}
        name = "vllm:spec_decode_num_accepted_tokens_per_pos"
        yield self._counter_by(name, text, "position", totals)

    def _gauges(self) -> Iterator[Metric]:
        scheduler, config = self._engine.scheduler, self._engine.config
        pool = scheduler.pool
        usage, waiting = pool.usage, scheduler.num_waiting
        for name, text, value in (
            ("num_requests_running", "Sequences running.", len(scheduler.running)),
            ("num_requests_waiting", "Sequences waiting.", waiting),
            ("kv_cache_usage_perc", "Share of the pool in use, 0 to 1.", usage),
            ("gpu_cache_usage_perc", "The same, under the name that older routers read.", usage),
        ):
            yield _gauge(f"vllm:{name}", text, value, self._labels)
        text, labelled = "Sequences waiting, by why.", [*self._labels, "reason"]
        by_reason = GaugeMetricFamily("vllm:num_requests_waiting_by_reason", text, labels=labelled)
        # One that waits for a tier counts as running, so none is deferred.
        for reason, count in (("capacity", waiting), ("deferred", 0)):
            by_reason.add_metric([*self._labels.values(), reason], count)
        yield by_reason
        tokens = pool.capacity * config.block_size
        settings = {
            "engine": "0",
            "block_size": config.block_size,
            "num_gpu_blocks": pool.capacity,
            "kv_cache_size_tokens": tokens,
            "kv_cache_max_concurrency": tokens / self._max_model_len,
            "enable_prefix_caching": config.enable_prefix_caching,
            "prefix_caching_hash_algo": config.prefix_caching_hash_algo,
            "cache_dtype": config.kv_cache_dtype,
            "gpu_memory_utilization": config.gpu_memory_utilization,
            "kv_cache_memory_bytes": config.cache_bytes,
            "num_gpu_blocks_override": config.num_gpu_blocks_override,
        }
        labels = {name: str(value) for name, value in settings.items()}
        yield _gauge("vllm:cache_config_info", "The cache's settings.", 1, labels)
        running, waiting_for = (",".join(sorted(own)) for own in self._engine.adapter_names())
        adapters = {"running_lora_adapters": running, "waiting_lora_adapters": waiting_for}
        adapters["max_lora"] = str(config.max_loras * config.enable_lora)
        text = "The adapters in use. Its value is the time."
        yield _gauge("vllm:lora_requests_info", text, time.time(), adapters)

    def _counter(self, name: str, text: str, total: int) -> Metric:
        counter = CounterMetricFamily(f"vllm:{name}", text, labels=list(self._labels))
        counter.add_metric(list(self._labels.values()), total)
        return counter

    def _counter_by(self, name: str, text: str, label: str, totals: dict[str, int]) -> Metric:
        counter = CounterMetricFamily(name, text, labels=[*self._labels, label])
        for value, total in totals.items():
            counter.add_metric([*self._labels.values(), value], total)
        return counter


def _gauge(name: str, text: str, value: float, labels: dict[str, str]) -> Metric:
    gauge = GaugeMetricFamily(name, text, labels=list(labels))
    gauge.add_metric(list(labels.values()), value)
    return gauge


def _each(tiers: dict[str, Tier], count: str) -> dict[str, int]:
    return {name: getattr(tier.counts, count) for name, tier in tiers.items()}
