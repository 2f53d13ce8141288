"""A replica, without Ray."""

import asyncio
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from reprise import SamplingParams
from reprise.backends.cpu.machine import memory_bytes, usable_cores
from reprise.config import EngineConfig
from reprise.engine.delta import OutputCollector
from reprise.engine.loader import load
from reprise.engine.request import RawRequest, RequestOptions
from reprise.fleet.replica import Replica
from reprise.fleet.settings import read_serve_args
from reprise.fleet.wire import RemoteRequest


@pytest.fixture
def on_a_replica(tiny, monkeypatch):
    """It runs on a thread of its own, which it binds to one core."""

    async def live(work):
        replica, core = Replica(), min(os.sched_getaffinity(0))
        await replica.start(read_serve_args({"model": str(tiny)}), "a", 0, 1, [core])
        try:
            return await work(replica)
        finally:
            await replica.stop()

    monkeypatch.setenv("REPRISE_CPU_THREADS", "1")
    with ThreadPoolExecutor(1) as thread:
        yield lambda work: thread.submit(asyncio.run, live(work)).result()


def test_it_takes_its_share_of_the_default_pool(on_a_replica):
    async def pool_bytes(service):
        return service.engine.scheduler.pool.capacity * service.engine.runner.layout.whole

    _, taken = on_a_replica(lambda replica: replica.run(pool_bytes, "", {}))
    assert taken <= memory_bytes()[0] / 4 / usable_cores()


def test_a_fault_in_one_request_is_returned_and_logged(on_a_replica, caplog):
    async def faulty(service):
        raise KeyError("route")

    async def work(replica):
        _, refusal = await replica.run(faulty, "", {})
        return refusal, [progress async for progress in replica.generate(None, to="a")]

    refusal, [error] = on_a_replica(work)
    assert refusal.status == 500
    assert str(error).endswith("has failed on this request (AttributeError).")
    assert caplog.text.count("A request has failed") == 2


def test_an_order_carries_only_its_own_prompt(babbler):
    processor, _ = load(str(babbler), EngineConfig(num_gpu_blocks_override=8))
    options = RequestOptions(
        raw_request=RawRequest("/v1/completions", {"prompt": ["Mine.", "Another's."]})
    )
    request = processor.request("Mine.", SamplingParams(), options)
    sent = pickle.dumps(RemoteRequest.of(request, OutputCollector([request]).outputs[request.id]))
    assert (b"Mine." in sent, b"Another" in sent) == (True, False)
