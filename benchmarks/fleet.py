"""What routing gains and costs, on a local Ray with two replicas.

    python benchmarks/fleet.py [MODEL] [--rounds N]

The cost is the time added to the first token of a cached 2,000-token prompt, beside a single server
with as many threads as a replica. The gain is measured on documents that fit the two caches
together, but neither alone. The servers take turns. Last, the router is timed for larger fleets.
"""

import argparse
import os
import random
import statistics
import sys
import time
import timeit
from contextlib import contextmanager

import psutil

from reprise.backends.cpu.machine import usable_cores
from reprise.bench.client import Client
from reprise.bench.launch import launch
from reprise.bench.measure import Measurement
from reprise.bench.workloads import Conversation, Workload, words
from reprise.cache.chain import Chain
from reprise.cache.labels import Namespace
from reprise.fleet.router import Member, Router, block_hashes

DOCUMENTS, TURNS, DOCUMENT_TOKENS, BLOCKS = 9, 5, 600, 300


@contextmanager
def client(model, *flags):
    with launch(model, "--num-gpu-blocks-override", str(BLOCKS), *flags) as server:
        yield Client(server.url)
        server.process.terminate()
        server.process.wait()


def interleaved(rng):
    """Every document is asked about once, in a new order, before any is asked about again."""
    documents = [words(rng, DOCUMENT_TOKENS) for _ in range(DOCUMENTS)]
    order = [text for _ in range(TURNS) for text in rng.sample(documents, DOCUMENTS)]
    return Workload([Conversation(text, [words(rng, 24)]) for text in order], concurrency=2)


def compare_routing(fleets, rounds):
    measurements = {routing: Measurement() for routing in fleets}
    for seed in range(rounds):
        for routing, measurement in measurements.items():
            measurement.run(fleets[routing], interleaved(random.Random(seed)), 8)
    for routing, measurement in measurements.items():
        figures = measurement.summary()
        mean = 1000 * statistics.mean(timing.first_token_seconds for timing in measurement.timings)
        print(
            f"{routing:12} hit rate {figures['hit_rate']:.1%}, first token {mean:.0f} ms on average"
            f" and {figures['first_token_ms']['p50']:.0f} in the median"
        )


def time_gateway(fleet, single):
    """Each prompt is asked only a few times, so that the router keeps it on one replica."""
    added = []
    for seed in range(20):
        messages = [{"role": "user", "content": words(random.Random(-seed), 1970)}]
        latencies = []
        for server in (fleet, single):
            server.ask(messages, 1)
            time.sleep(0.3)
            latencies.append(min(server.ask(messages, 1).first_token_seconds for _ in range(3)))
        added.append(latencies[0] - latencies[1])
    print(f"The fleet adds {1000 * statistics.median(added):.1f} ms to a 2,000-token request")


def time_messages(model):
    """The gateway's processor time for a token of a single stream, which is one message."""
    with launch(model, "--replicas=1") as server:
        fleet, gateway = Client(server.url), psutil.Process(server.process.pid)
        fleet.ask("Hello", 8)
        before = sum(gateway.cpu_times()[:2])
        fleet.ask("Hello", 500)
        taken = sum(gateway.cpu_times()[:2]) - before
        server.process.terminate()
        server.process.wait()
    print(f"A message from a replica costs the gateway {1000 * taken / 500:.1f} ms")


def index_bytes(blocks=10_000):
    hashes = {random.getrandbits(64) for _ in range(blocks)}
    return (sys.getsizeof(hashes) + sum(map(sys.getsizeof, hashes))) / blocks


def time_router(replicas):
    rng, router = random.Random(0), Router("cache-aware", 16)
    members = {str(n): Member({rng.getrandbits(64) for _ in range(2000)}) for n in range(replicas)}

    def route():
        chain = Chain(Namespace().root, range(2000), 16)
        ticket = router.route(block_hashes(chain), 2000, members)
        ticket.on_finish()
        ticket.on_report()

    changes = [(rng.getrandbits(64), held) for held in (True, False) for _ in range(50_000)]
    learning = timeit.timeit(lambda: Member().update(changes), number=1) / len(changes)
    print(
        f"{replicas:5} replicas: {timeit.timeit(route, number=100) * 10:.2f} ms a request, "
        f"{1e6 * learning:.2f} µs a change"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["REPRISE_CPU_THREADS"] = str(max(1, usable_cores() // 2))
    with client(arguments.model, "--replicas=2") as cache_aware:
        with client(arguments.model) as single:
            time_gateway(cache_aware, single)
        with client(arguments.model, "--replicas=2", "--routing=round-robin") as round_robin:
            fleets = {"cache-aware": cache_aware, "round-robin": round_robin}
            compare_routing(fleets, arguments.rounds)
    time_messages(arguments.model)
    print(f"The index takes {index_bytes():.0f} bytes a block")
    for replicas in (2, 16, 64, 1000):
        time_router(replicas)


if __name__ == "__main__":
    main()
