"""The server's start-up time, its idle cost, and its memory and /health under many streams.

    python benchmarks/server.py [MODEL] [--streams N]

The peak is that of the process's own memory and the pages of the model's files that it has mapped.

The pool is small enough for one wave of streams to fill it, so any later growth is a leak.
"""

import argparse
import random
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import psutil

from reprise.bench.client import Client
from reprise.bench.launch import launch
from reprise.bench.workloads import words
from reprise.models.hub import open_model

HELLO = [{"role": "user", "content": "Hello"}]
rng = random.Random(0)


def first_answer(model):
    start = time.perf_counter()
    with launch(model) as server:
        Client(server.url).ask(HELLO, 1)
        return time.perf_counter() - start


def run_streams(url, streams):
    client = Client(url)
    with ThreadPoolExecutor(streams) as pool:
        questions = [[{"role": "user", "content": words(rng, 4)}] for _ in range(streams)]
        answers = pool.map(lambda question: client.ask(question, 16), questions)
        assert all(answer.output_tokens == 16 for answer in answers)


def health_latencies(url, streams):
    """Of /health under load. The streams' client has its own process, so as not to add to them."""
    latencies = []
    with ProcessPoolExecutor(1) as other_process:
        running = other_process.submit(run_streams, url, streams)
        while not running.done():
            start = time.perf_counter()
            urlopen(f"{url}/health").close()
            latencies.append(1000 * (time.perf_counter() - start))
            time.sleep(0.05)
        running.result()
    return latencies


def megabytes(process):
    return f"{process.memory_info().rss / 1e6:.0f} MB"


def peak_megabytes(process):
    kibibytes = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    return f"{int(kibibytes) * 1024 / 1e6:.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--streams", type=int, default=200)
    arguments = parser.parse_args()
    weights = sum(path.stat().st_size for path in open_model(arguments.model).weight_files())

    starts = [first_answer(arguments.model) for _ in range(5)]
    print(f"First answer: {statistics.median(starts):.2f} s after the command")
    with launch(arguments.model, "--num-gpu-blocks-override", "320") as server:
        process = psutil.Process(server.process.pid)
        Client(server.url).ask(HELLO, 1)
        time.sleep(3)
        print(f"Idle: {process.cpu_percent(5):.1f}% of a core")
        print(f"Memory: {megabytes(process)}, for {weights / 1e6:.0f} MB of weights")
        print(f"Peak while loading: {peak_megabytes(process)}")
        for _ in range(3 if arguments.streams else 0):
            latencies = health_latencies(server.url, arguments.streams)
            median, p99, worst = np.percentile(latencies, (50, 99, 100))
            print(
                f"{arguments.streams} streams: {megabytes(process)}, /health in {median:.0f} ms, "
                f"{p99:.0f} ms at p99 and {worst:.0f} ms at worst"
            )


if __name__ == "__main__":
    main()
