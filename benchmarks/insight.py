"""The time and memory of `reprise analyze`, beside the time that tokenizing its log takes.

    python benchmarks/insight.py [KIND ...] [--model MODEL] [--requests N ...]

Tokenizing is the tokenizers library's fastest call on the rendered prompts, with every core. Each
side is a process, timed from its start to its end.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from reprise.bench.workloads import words
from reprise.models.hub import open_model

TOKENIZE = """
import itertools, json, sys, tokenizers
tokenizer, log = tokenizers.Tokenizer.from_file(sys.argv[1]), open(sys.argv[2])
turn = "<|im_start|>{role}\\n{content}<|im_end|>\\n".format_map
while lines := list(itertools.islice(log, 256)):
    texts = ["".join(map(turn, json.loads(line)["messages"])) for line in lines]
    [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
"""


def prose(rng, length):
    return " ".join(words(rng, 10).capitalize() + "." for _ in range(length // 10))


def well_ordered(rng):
    """Ten applications, and a new question in each request."""
    systems = [prose(rng, 800) for _ in range(10)]
    while True:
        yield rng.choice(systems), prose(rng, 60)


def repeated(rng):
    """The same thousand requests again and again, so that nothing distinct is added."""
    requests = [request for request, _ in zip(well_ordered(rng), range(1000), strict=False)]
    while True:
        yield rng.choice(requests)


def unrelated(rng):
    while True:
        yield "Be brief.", prose(rng, 800)


def timestamped(rng):
    """One finding: a timestamp before the instructions."""
    for second, (system, question) in enumerate(well_ordered(rng)):
        yield f"It is {time.asctime(time.gmtime(second))}.\n{system}", question


def shuffled(rng):
    """Two findings: the timestamp and, once that is fixed, the order of the passages."""
    topics = [[prose(rng, 100) for _ in range(4)] for _ in range(20)]
    for system, question in timestamped(rng):
        yield system, "\n\n".join([*rng.sample(rng.choice(topics), 4), question])


def chats(rng):
    """Conversations of eight turns, fifty at a time."""
    system = prose(rng, 400)
    while True:
        users = [[prose(rng, 40) for _ in range(15)] for _ in range(50)]
        for turn in range(8):
            yield from ((system, *said[: 2 * turn + 1]) for said in users)


MAKERS = well_ordered, repeated, chats, unrelated, timestamped, shuffled
KINDS = {maker.__name__: maker for maker in MAKERS}


def write_log(path, kind, count):
    with path.open("w") as file:
        for texts, _ in zip(kind(random.Random(0)), range(count), strict=False):
            roles = ["system", *["user", "assistant"] * len(texts)]
            messages = [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]
            print(json.dumps({"messages": messages}), file=file)


def run(*arguments):
    """Run Python, and return its output, its seconds and its peak megabytes."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return output, time.perf_counter() - start, usage.ru_maxrss / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", help=", ".join(KINDS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--requests", nargs="+", type=int, default=[5_000, 50_000])
    arguments = parser.parse_args()
    folder = open_model(arguments.model).path
    print("Log           Requests  Findings  Tokenizing  Analysis   Ratio   Memory")
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "log.jsonl")
        for name in arguments.kinds or KINDS:
            for count in arguments.requests:
                write_log(log, KINDS[name], count)
                _, tokenizing, _ = run("-c", TOKENIZE, folder / "tokenizer.json", log)
                report, taken, memory = run(
                    "-m", "reprise", "analyze", log, "--model", folder, "--json"
                )
                findings = len(json.loads(report)["findings"])
                print(
                    f"{name:13}{count:9,}{findings:10}{tokenizing:10.1f} s"
                    f"{taken:8.1f} s{taken / tokenizing:7.1f}x{memory:6.0f} MB",
                    flush=True,
                )


if __name__ == "__main__":
    main()
