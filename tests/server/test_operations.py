import asyncio
import logging

import reprise
from reprise.server.monitoring.stats_log import log_recent_work
from tests.support import ask, tokens


def test_probes_and_models(server):
    assert server.http.get("/health").status_code == 200
    assert server.http.get("/version").json() == {"version": reprise.__version__}
    assert [(m.id, m.max_model_len) for m in server.client.models.list()] == [
        ("babbler", 8192),
        ("alias", 8192),
    ]
    assert server.complete("Hi", model="alias").model == "babbler"


def test_metrics_carry_vllms_names_and_labels(server):
    before = server.metric("time_to_first_token_seconds_count")
    server.complete("Hi", n=2)
    assert server.metric("time_to_first_token_seconds_count") == before + 1
    samples = {sample.name: sample for sample in server.samples()}
    for name in (
        "prefix_cache_queries_total",
        "prefix_cache_hits_total",
        "external_prefix_cache_hits_total",
        "num_requests_running",
        "num_requests_waiting",
        "kv_cache_usage_perc",
        "e2e_request_latency_seconds_sum",
        "inter_token_latency_seconds_count",
    ):
        assert samples[f"vllm:{name}"].labels == {"model_name": "babbler", "engine": "0"}
    settings = samples["vllm:cache_config_info"].labels
    assert (settings["block_size"], settings["enable_prefix_caching"]) == ("16", "True")


def test_the_log_line_gives_the_recent_hit_rate_and_is_quiet_when_idle(tiny, caplog):
    llm = reprise.LLM(tiny)
    ask(llm, tokens(100))

    async def one_busy_period():
        logger = asyncio.create_task(log_recent_work(llm._engine, period=0.001))
        await asyncio.sleep(0)
        ask(llm, tokens(100))
        for _ in range(5):
            await asyncio.sleep(0.002)
        logger.cancel()

    caplog.clear()
    with caplog.at_level(logging.INFO):
        asyncio.run(one_busy_period())
    (line,) = caplog.messages
    assert "hit rate: 99.0% recently, 49.5% in all" in line
