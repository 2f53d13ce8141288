"""Adapters and pooling models in a fleet, on a real Ray."""

import os
import re
import signal

import pytest

from reprise import LLM
from reprise.bench.launch import launch
from reprise.models.hub import locate
from tests.adapters.training import write_adapter
from tests.fleet.watching import HEADER, replicas
from tests.pooling.texts import EMBEDDER
from tests.server.harness import GREEDY, serving, wait_until
from tests.support import greedy, tokens

pytestmark = pytest.mark.slow


@pytest.fixture(scope="session")
def embedder():
    """It is downloaded before the network goes."""
    return locate(EMBEDDER)


def test_adapters_and_embeddings_outlast_a_replica(embedder, babbler, island, tmp_path):
    first, second = (write_adapter(tmp_path / name, babbler, n) for n, name in enumerate("ab"))
    lone = LLM(babbler, enable_lora=True)
    flags = "--enable-lora", "--lora-modules", f"a={first.path}", "--allow-runtime-lora-updating"
    flags += "--replicas", "2", "--pooling-models", f"embed={embedder}"

    def replica_that_answers(adapter, seed):
        body = GREEDY | {"model": adapter.name, "prompt": tokens(20, seed), "ignore_eos": True}
        response = fleet.http.post("/v1/completions", json=body)
        (expected,) = lone.generate(
            [body["prompt"]], greedy(), use_tqdm=False, lora_request=adapter
        )
        assert response.json()["choices"][0]["text"] == expected.outputs[0].text
        return response.headers[HEADER]

    def embedded():
        return fleet.client.embeddings.create(model="embed", input="Some text.").data

    with serving(babbler, *flags, start=launch) as fleet:
        wait_until(lambda: len(replicas(fleet)) == 2)
        named = {"lora_name": "b", "lora_path": second.path}
        assert fleet.http.post("/v1/load_lora_adapter", json=named).is_success
        assert [card.id for card in fleet.client.models.list()][1:] == ["a", "b", "embed"]
        homes = [{replica_that_answers(own, n) for n in range(5)} for own in (first, second)]
        assert (list(map(len, homes)), homes[0] != homes[1]) == ([1, 1], True)

        assert fleet.http.post(
            "/v1/cache/pin", json={"model": "b", "prompt": tokens(40)}
        ).is_success
        before, old = embedded(), set(replicas(fleet))
        for pid in re.findall(r"has joined: process (\d+)", "".join(fleet.launched.log)):
            os.kill(int(pid), signal.SIGKILL)
        wait_until(lambda: set(replicas(fleet)) - old)
        wait_until(lambda: fleet.http.get("/v1/cache").json().get("pinned_tokens"))
        assert replica_that_answers(second, 9) not in old
        assert embedded() == before
        assert fleet.http.post("/v1/unload_lora_adapter", json=named).is_success
        assert fleet.http.get("/v1/models/b").status_code == 404
