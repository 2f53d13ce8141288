"""Race OpenAI-compatible servers on prefix-caching workloads, taking turns in one run.

    python benchmarks/race.py ours=.venv/bin/python vllm=http://127.0.0.1:8101
    python benchmarks/race.py new=.venv/bin/python old=../old/.venv/bin/python --workloads single

A server is NAME=URL if it is running, or NAME=PYTHON to start the Reprise that this interpreter
has. rivals/ sets up and starts the other engines. A server needs a context of 4,096 tokens.

All get the same prompts, new in each round, and each figure is the median over the rounds. The
lead is how many times better the first server is than the best of the others. In brackets are
its lowest and highest in any one round.
"""

import argparse
import json
import random
import shlex
import signal
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from reprise.bench.client import Client
from reprise.bench.launch import launch
from reprise.bench.measure import Measurement
from reprise.bench.workloads import Conversation, Workload, words


class StrictClient(Client):
    """A server that stops early would look faster than it is."""

    def ask(self, prompt, max_tokens):
        timing = super().ask(prompt, max_tokens)
        if timing.output_tokens != max_tokens:
            raise SystemExit(f"{self._url} gave {timing.output_tokens} of {max_tokens} tokens.")
        return timing


def seconds_for(client, prompts, max_tokens, concurrency):
    start = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        list(pool.map(lambda prompt: client.ask(prompt, max_tokens), prompts))
    return time.perf_counter() - start


def single(client, rng):
    """One user: a 2,000-token document read cold, then new 32-token questions about it."""
    document = words(rng, rng.randint(1940, 2060))
    cold, *warm, long = (client.ask(f"{document} {words(rng, 32)}", n) for n in [1] * 6 + [96])
    return {
        "cold prefill tok/s": cold.prompt_tokens / cold.first_token_seconds,
        "warm first token ms": 1000 * statistics.median(t.first_token_seconds for t in warm),
        "decode tok/s": (long.output_tokens - 1) / (long.seconds - long.first_token_seconds),
    }


def shared(client, rng):
    """32 requests, 16 at once, behind one cold 1,500-token prefix, with 64 tokens out."""
    prefix = words(rng, rng.randint(1440, 1560))
    prompts = [f"{prefix} {words(rng, rng.randint(24, 56))}" for _ in range(32)]
    return {"shared prefix out tok/s": 32 * 64 / seconds_for(client, prompts, 64, concurrency=16)}


def chat(client, rng):
    """6 conversations of 4 turns, 3 at once, under one 600-token system prompt."""
    system, measurement = words(rng, 600), Measurement()
    turns = [[words(rng, rng.randint(40, 120)) for _ in range(4)] for _ in range(6)]
    workload = Workload([Conversation(system, questions) for questions in turns], concurrency=3)
    measurement.run(client, workload, output_tokens=32)
    return {"chat turns/s": measurement.summary()["requests_per_s"]}


def unique(client, rng):
    """Nothing to reuse: 8 different 400-token prompts at once, with 32 tokens out."""
    prompts = [words(rng, 400) for _ in range(8)]
    return {"no reuse req/s": 8 / seconds_for(client, prompts, 32, concurrency=8)}


WORKLOADS = {workload.__name__: workload for workload in (single, shared, chat, unique)}


def race(clients, workloads, rounds, seed):
    """Each round's value, by figure and server."""
    for client in clients.values():
        client.ask(words(random.Random(seed), 200), 8)  # A warm-up.
    samples = defaultdict(lambda: {name: [] for name in clients})
    for workload in workloads:
        for number in range(rounds):
            # The order flips each round, so that a drift in the machine's speed favours nobody.
            for name in reversed(clients) if number % 2 else clients:
                rng = random.Random(f"{seed} {workload} {number}")
                for figure, value in WORKLOADS[workload](clients[name], rng).items():
                    samples[figure][name].append(value)
    return samples


def lead(figure, first, *others):
    return min(others) / first if figure.endswith(" ms") else first / max(others)


def print_table(names, samples):
    print(f"{'':26}" + "".join(f"{name:>12}" for name in names) + "      lead" * (len(names) > 1))
    for figure, by_server in samples.items():
        medians = [statistics.median(values) for values in by_server.values()]
        row = f"{figure:26}" + "".join(f"{median:12.2f}" for median in medians)
        if len(names) > 1:
            leads = [lead(figure, *values) for values in zip(*by_server.values(), strict=True)]
            row += f"{lead(figure, *medians):9.3f}x ({min(leads):.2f} to {max(leads):.2f})"
        print(row)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("servers", nargs="+", metavar="NAME=URL|NAME=PYTHON")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="to start")
    parser.add_argument("--flags", default="", help='to start with: --flags="--quantization int8"')
    parser.add_argument("--seed", type=int, default=time.time_ns(), help="new in each run")
    parser.add_argument("--json", action="store_true", help="print every round's figures")
    arguments = parser.parse_intermixed_args()
    servers = dict(server.partition("=")[::2] for server in arguments.servers)
    if len(servers) < len(arguments.servers) or not all(servers.values()) or arguments.rounds < 1:
        parser.error("Give each server a name of its own, as in NAME=URL, and at least one round.")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stops the servers started here.
    with ExitStack() as stack:
        clients, flags = {}, shlex.split(arguments.flags)
        for name, target in servers.items():
            if "://" not in target:
                target = stack.enter_context(launch(arguments.model, *flags, python=target)).url
            clients[name] = StrictClient(target)
        samples = race(clients, arguments.workloads, arguments.rounds, arguments.seed)
    if arguments.json:
        print(json.dumps(samples))
    else:
        print_table(list(clients), samples)


if __name__ == "__main__":
    main()
