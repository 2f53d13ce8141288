"""The example Serve config, run by Ray's own command."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import httpx2
import psutil
import pytest
import yaml

from reprise import InvalidValue
from reprise.fleet.ray_isolation import isolated_environment
from reprise.fleet.settings import read_serve_args
from tests.fleet.network import calls_abroad
from tests.fleet.watching import eventually, failovers
from tests.server.harness import Server, cached, wait_until
from tests.support import tokens

EXAMPLE = Path(__file__).parents[2] / "examples" / "ray-serve.yaml"
TRIES = 12  # Enough that both gateways get some.


@pytest.fixture(scope="module")
def example(island, babbler, tmp_path_factory):
    """Ray's proxy gives each request to one of the two gateways, at random."""

    def is_ready():
        assert process.poll() is None
        with suppress(httpx2.TransportError):
            metrics = (server.http.get("/metrics").text for _ in range(TRIES))
            return all(text.count("reprise:replica_info{") == 2 for text in metrics)

    config, folder = yaml.safe_load(EXAMPLE.read_text()), tmp_path_factory.mktemp("example")
    config["applications"][0]["args"] |= {"model": str(babbler), "api-key": ["none", "bob"]}
    (folder / "serve.yaml").write_text(yaml.dump(config))
    command = [Path(sys.executable).with_name("serve"), "run", folder / "serve.yaml"]
    # Not the last cluster that was started on this machine, and not behind its other work.
    own = isolated_environment(folder) | {"RAY_ADDRESS": "local", "RAY_worker_niceness": "0"}
    own["RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S"] = "60"  # Ray gives a busy machine only 15 seconds.
    with subprocess.Popen(command, env=os.environ | own) as process:
        server = Server(SimpleNamespace(url="http://127.0.0.1:8000", process=process))
        try:
            eventually(is_ready)
            yield server
        finally:
            process.send_signal(signal.SIGINT)
    assert calls_abroad() == 0


def processes(server, deployment):
    """Ray puts the deployment's name in the title of each of its processes."""
    found = []
    for process in psutil.Process(server.launched.process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] * (f":reprise:{deployment}" in " ".join(process.cmdline()))
    return found


def counted(server, route):
    counts = (s for s in server.samples() if s.name == "reprise:http_requests_total")
    return sum(sample.value for sample in counts if sample.labels["route"] == route)


@pytest.mark.slow
def test_the_example(example):
    def is_a_whole_hit():
        *chunks, last = example.chat("Tell me more. " * 50, stream=True)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert text == whole.choices[0].message.content
        return cached(last) == whole.usage.prompt_tokens - 1

    whole = example.chat("Tell me more. " * 50)
    wait_until(is_a_whole_hit)
    assert Server(example.launched, "wrong").http.get("/v1/models").status_code == 401


@pytest.mark.slow
def test_each_prompt_of_a_request_reaches_its_own_replica(example):
    reply = example.complete([tokens(40, 100 + seed) for seed in range(8)], max_tokens=2)
    assert [len(choice.token_ids) for choice in reply.choices] == [2] * 8
    assert failovers(example) == 0


@pytest.mark.slow
def test_gateways_share_stored_responses(example):
    responses, bob = example.client.responses, Server(example.launched, "bob")
    for _ in range(TRIES):
        first = responses.create(model="", input="Why?", max_output_tokens=16)
        asked = {"input": "And?", "previous_response_id": first.id, "max_output_tokens": 16}
        assert responses.create(model="", **asked).usage.input_tokens > first.usage.total_tokens
        assert responses.retrieve(first.id).output_text == first.output_text
        assert bob.http.get(f"/v1/responses/{first.id}").status_code == 404
        responses.delete(first.id)
        assert example.http.get(f"/v1/responses/{first.id}").status_code == 404


@pytest.mark.slow
def test_gateways_add_up_their_counters(example):
    for _ in range(TRIES):
        example.http.get("/version")
    wait_until(lambda: counted(example, "/version") == TRIES)
    assert {counted(example, "/version") for _ in range(TRIES)} == {TRIES}


@pytest.mark.slow
def test_a_new_replica_gets_the_pins_that_no_gateway_has_removed(example):
    def pinned():
        listed = example.http.get("/v1/cache").json()["prefixes"]
        return {own["id"]: set(own["replicas"]) for own in listed if own["pinned_until"]}

    bodies = ({"prompt": tokens(32, seed)} for seed in range(TRIES))
    *removed, kept = (example.http.post("/v1/cache/pin", json=own).json()["id"] for own in bodies)
    for prefix in removed:
        assert example.http.post("/v1/cache/unpin", json={"id": prefix}).json()["success"]
    old = pinned()[kept]
    processes(example, "Replica")[0].kill()
    # Pins are renewed in order, so the others would have come back by now.
    eventually(lambda: pinned()[kept] - old)
    assert pinned().keys() == {kept}


@pytest.mark.slow
def test_a_client_that_hangs_up_is_no_failure(example):
    def ended():
        samples = (s for s in example.samples() if s.name == "reprise:http_requests_total")
        return {s.labels["status"]: s.value for s in samples if s.labels["route"] == "/invocations"}

    body = {"prompt": "Hi", "max_tokens": 8000, "n": 8, "ignore_eos": True}
    with example.http.stream("POST", "/invocations", json=body | {"stream": True}) as stream:
        next(stream.iter_lines())
    with pytest.raises(httpx2.ReadTimeout):
        example.http.post("/invocations", json=body, timeout=2)
    eventually(lambda: sum(ended().values()) == 2)
    assert ended() == {"200": 1, "499": 1}


@pytest.mark.slow
def test_the_fleet_outlives_a_ledger_that_hangs(example):
    def is_stored():
        body = {"input": "Why?", "max_output_tokens": 16}
        return example.http.post("/v1/responses", json=body).json()["store"]

    (ledger,) = processes(example, "Ledger")
    ledger.suspend()
    try:
        assert not is_stored()
        assert example.http.get("/metrics").text.count("reprise:replica_info{") == 2
    finally:
        ledger.kill()
    eventually(lambda: all(is_stored() for _ in range(TRIES)))


def test_args_are_spelled_as_flags():
    args = {
        "model": "m",
        "--Block-Size": 32,
        "api_key": 7,
        "speculative-config": {"method": "ngram", "num_speculative_tokens": 3},
    }
    _, engine, server, fleet = read_serve_args(args | {"routing": "round-robin"})
    assert (engine.block_size, server.api_key, fleet.routing) == (32, ("7",), "round-robin")
    assert engine.drafting.num_speculative_tokens == 3


@pytest.mark.parametrize("bad", [{"model": None}, {"routing": "x"}, {"replicas": 0}, {"blok": 1}])
def test_a_bad_arg_is_named(bad):
    with pytest.raises(InvalidValue, match=next(iter(bad))):
        read_serve_args({"model": "m"} | bad)


def test_replicas_may_not_share_a_port():
    events = {"enable_kv_cache_events": True, "replay_endpoint": "tcp://127.0.0.1:5559"}
    args = {"model": "m", "kv-events-config": events}
    read_serve_args(args | {"replicas": 2})
    with pytest.raises(InvalidValue, match="3 or more apart"):
        read_serve_args(args | {"replicas": 3})
