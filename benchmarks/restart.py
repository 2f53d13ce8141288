"""How much sooner a long prompt's first token comes after a restart, from a cache folder.

    python benchmarks/restart.py [MODEL] [--rounds N]

The folder's file is dropped from the page cache in between, as after a reboot.
"""

import argparse
import os
import random
import statistics
import tempfile
from pathlib import Path

from reprise.bench.client import Client
from reprise.bench.launch import launch
from reprise.bench.workloads import words


def first_token(model, folder, prompt):
    with launch(model, "--cache-dir", folder) as server:
        timing = Client(server.url).ask([{"role": "user", "content": prompt}], 1)
        server.process.terminate()
        server.process.wait()
    with Path(folder, "blocks-1.sqlite").open("rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return timing


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    ratios = []
    for seed in range(arguments.rounds):
        with tempfile.TemporaryDirectory() as folder:
            prompt = words(random.Random(seed), 1970)
            cold, warm = (first_token(arguments.model, folder, prompt) for _ in range(2))
        ratios.append(cold.first_token_seconds / warm.first_token_seconds)
        print(
            f"Cold {cold.first_token_seconds:.2f} s, restarted {warm.first_token_seconds:.2f} s "
            f"with {warm.cached_tokens} of {warm.prompt_tokens} tokens cached"
        )
    print(f"{statistics.median(ratios):.1f} times sooner")


if __name__ == "__main__":
    main()
