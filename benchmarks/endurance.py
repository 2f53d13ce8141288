"""The server's memory over many requests, with a small pool, a disk and Valkey.

    python benchmarks/endurance.py [--requests 100000]

The model is a tiny random one. Half of the requests repeat a known prompt, and their tokens and
logprobs must be those of a server that caches nothing. The others add new text to a known prompt.
It needs valkey-server or redis-server.
"""

import argparse
import json
import random
import socket
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
from soak import send, valkey
from soak_traffic import COMPLETIONS, KEYS, Call
from tiny_model import write_tiny_model

from reprise.bench.launch import launch
from reprise.bench.workloads import words

KNOWN, BURST = 1000, 1000
rng = random.Random(0)


def answer(url, prompt):
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 0}
    reply = send(url, Call(KEYS[len(prompt) % 2], COMPLETIONS, json.dumps(body).encode()))
    return reply.events[0]["choices"]


def run(folder, clients, requests, port):
    """The megabytes after each burst, and how many answers have changed."""
    command = *write_tiny_model(folder), "--api-key", *KEYS, "--disable-uvicorn-access-log"
    known = [words(rng, rng.randrange(20, 200)) for _ in range(KNOWN)]
    with launch(*command, "--no-enable-prefix-caching", "--no-speculation") as reference:
        answers = clients.map(partial(answer, reference.url), known)
        expected = dict(zip(known, answers, strict=True))
    tiers = "--cache-dir", str(folder / "cache"), "--cache-dir-size", "100M"
    tiers += "--cache-url", f"valkey://127.0.0.1:{port}"
    megabytes, changed = [], 0
    with launch(*command, *tiers, "--num-gpu-blocks-override", "1024") as server:
        time.sleep(5)  # It prepares for grammars when it is first idle, which takes memory once.
        while len(megabytes) * BURST < requests:
            prompts = [rng.choice(known) + n % 2 * words(rng, 40) for n in range(BURST)]
            answers = clients.map(partial(answer, server.url), prompts)
            pairs = zip(prompts, answers, strict=True)
            changed += sum(expected.get(prompt, got) != got for prompt, got in pairs)
            megabytes.append(psutil.Process(server.process.pid).memory_info().rss / 1e6)
            print(f"{len(megabytes) * BURST:7} requests: {megabytes[-1]:.0f} MB")
    return megabytes, changed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=100_000)
    requests = parser.parse_args().requests
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor(8) as clients,
        valkey(port, 200 << 20),
    ):
        megabytes, changed = run(Path(folder), clients, requests, port)
    second_half = megabytes[len(megabytes) // 2 :]
    spread = (max(second_half) - min(second_half)) / statistics.median(second_half)
    print(f"Memory moved by {spread:.1%} in the second half. {changed} answers changed.")
    sys.exit(changed > 0 or spread > 0.02)


if __name__ == "__main__":
    main()
