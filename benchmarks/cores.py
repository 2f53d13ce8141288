"""Count each step's tasks and serial time, to see how it would divide among many cores.

    python benchmarks/cores.py [MODEL] [--threads 4 16 64]

One thread rehearses the step as it is split for so many, and times each job. A job then takes as
many rounds as its tasks need, and a barrier. So the speed-up is an upper bound: it leaves out
the memory's bandwidth, which is what limits a decode on a real machine. The weights are random.
"""

import argparse
import os
import time

from roofline import BLOCK, make_batch

from reprise.backends.cpu.backend import CpuBackend
from reprise.config import EngineConfig
from reprise.models.dummy import DummyCheckpoint
from reprise.models.hub import open_model
from reprise.models.reader import read_decoder

BARRIER_SECONDS = 3e-6  # An assumption.
# As in roofline.py: sequences, new tokens in each, tokens of shared and of private context.
STEPS = {
    "prefill a chunk at 1536": (1, 512, 0, 1536),
    "32 tokens at 2000": (1, 32, 0, 2000),
    "decode 1 at 500": (1, 1, 0, 500),
    "decode 1 at 8000": (1, 1, 0, 8000),
    "decode 16 at 400": (16, 1, 0, 400),
}


def rehearse(runner, device, batch, threads):
    device.rehearsal, start = [], time.perf_counter()
    runner.run(batch)
    whole, jobs = time.perf_counter() - start, device.rehearsal
    outside = whole - sum(seconds for _, seconds in jobs)
    serial = outside + sum(seconds for tasks, seconds in jobs if tasks == 1)
    shared = [(tasks, seconds) for tasks, seconds in jobs if tasks > 1]
    parallel = sum(-(-n // threads) * seconds / n + BARRIER_SECONDS for n, seconds in shared)
    starved = sum(seconds for tasks, seconds in shared if tasks < threads)
    counts = len(shared), sum(tasks for tasks, _ in shared)
    return *counts, 100 * serial / whole, 100 * starved / whole, whole / (serial + parallel)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--threads", type=int, nargs="+", default=[4, 16, 64])
    arguments = parser.parse_args()
    spec = open_model(arguments.model).spec()
    columns = "threads", "jobs", "tasks", "% serial", "% too few", "speed-up"
    print(f"{'':26}" + "".join(f"{column:>11}" for column in columns))
    for threads in arguments.threads:
        os.environ["REPRISE_CPU_THREADS"] = str(threads)
        backend = CpuBackend(EngineConfig())
        backend.device.rehearsal = []
        forward = read_decoder(spec, DummyCheckpoint(), backend).forward
        runner = backend.compile(forward, spec.cache, 512, 512 * BLOCK)
        for name, step in STEPS.items():
            runner.run(batch := make_batch(*step, spec.vocab_size))  # It touches the memory.
            row = threads, *rehearse(runner, backend.device, batch, threads)
            print(f"{name:26}" + "".join(f"{round(x, 1):11}" for x in row))


if __name__ == "__main__":
    main()
