import json
import subprocess
import sys

import psutil

from tests.processes import run_reprise
from tests.server.harness import serving, wait_until

SHORT = ["--prefix-tokens", "400", "--output-tokens", "2"]


def bench(*arguments):
    return run_reprise("bench", *arguments, *SHORT, check=False)


def test_a_model_runs_with_caching_on_and_off(babbler):
    results = json.loads(bench(babbler, "--json").stdout)["results"]
    rates = {(row["workload"], row["server"]): row["hit_rate"] for row in results}
    for workload in ("system-prompt", "document-qa", "multi-turn"):
        assert rates[workload, "caching on"] > 0.5
        assert rates[workload, "caching off"] == 0
    assert rates["no-reuse", "caching on"] < 0.05
    assert all(0 < row["first_token_ms"]["p50"] <= row["first_token_ms"]["p99"] for row in results)


def test_urls_get_a_table_and_a_chart(babbler):
    with serving(babbler) as server:
        printed = bench(f"[mine]={server.url}/v1", "--workloads", "no-reuse").stdout
    assert printed.count("[mine]") == 2
    assert "Hit rate" in printed
    assert "█" in printed
    assert "Is the server running?" in bench(server.url).stderr


def test_being_terminated_stops_its_servers(babbler):
    command = [sys.executable, "-m", "reprise", "bench", babbler, "--rounds", "1000"]
    with subprocess.Popen(command) as process:
        wait_until(lambda: len(psutil.Process(process.pid).children()) == 2)
        servers = psutil.Process(process.pid).children()
        wait_until(lambda: all(server.net_connections() for server in servers))
        process.terminate()
    assert not any(server.is_running() for server in servers)
