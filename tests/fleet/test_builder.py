"""The example Serve config, run by Ray's own command."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest
import yaml

from reprise import InvalidValue
from reprise.fleet.ray_isolation import isolated_environment
from reprise.fleet.settings import read_serve_args
from tests.fleet.network import calls_abroad
from tests.server.harness import Server, cached, wait_until

EXAMPLE = Path(__file__).parents[2] / "examples" / "ray-serve.yaml"


@pytest.mark.slow
def test_the_example(island, babbler, tmp_path):
    def is_ready():
        assert process.poll() is None
        with suppress(httpx2.TransportError):
            return server.http.get("/metrics").text.count("reprise:replica_info{") == 2

    config = yaml.safe_load(EXAMPLE.read_text())
    config["applications"][0]["args"] |= {"model": str(babbler), "api-key": "none"}
    (tmp_path / "serve.yaml").write_text(yaml.dump(config))
    command = [Path(sys.executable).with_name("serve"), "run", tmp_path / "serve.yaml"]
    server = Server(SimpleNamespace(url="http://127.0.0.1:8000"))
    # Not the last cluster that was started on this machine, and not behind its other work.
    own = isolated_environment(tmp_path) | {"RAY_ADDRESS": "local", "RAY_worker_niceness": "0"}
    with subprocess.Popen(command, env=os.environ | own) as process:
        try:
            wait_until(is_ready)
            whole = server.chat("Tell me more. " * 50)
            *chunks, last = server.chat("Tell me more. " * 50, stream=True)
            text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            assert text == whole.choices[0].message.content
            assert cached(last) == whole.usage.prompt_tokens - 1
            assert Server(server.launched, "wrong").http.get("/v1/models").status_code == 401
        finally:
            process.send_signal(signal.SIGINT)
    assert calls_abroad() == 0


def test_args_are_spelled_as_flags():
    args = {
        "model": "m",
        "--Block-Size": 32,
        "api_key": 7,
        "speculative-config": {"method": "ngram", "num_speculative_tokens": 3},
    }
    _, engine, server, fleet = read_serve_args(args | {"routing": "round-robin"})
    assert (engine.block_size, server.api_key, fleet.routing) == (32, ("7",), "round-robin")
    assert engine.speculation.num_speculative_tokens == 3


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
