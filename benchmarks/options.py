"""What each option costs or gains. The two sides take turns, on the same prompts.

    python benchmarks/options.py [--model MODEL] [--rounds N] [COMPARISON ...]

Each figure is the median over the rounds of the option's speed over the baseline's.
"""

import argparse
import colorsys
import fnmatch
import heapq
import inspect
import random
import shutil
import statistics
import tempfile
import textwrap
import time
from functools import cache
from itertools import cycle
from pathlib import Path

from random_adapter import write_adapter

from reprise import LLM, SamplingParams
from reprise.bench.workloads import words
from reprise.engine.request import RequestOptions
from reprise.insight.live.tracker import MissTracker

ENGINES = {
    "drafting": {"speculation": True},
    "uncached": {"enable_prefix_caching": False},
    "int8": {"quantization": "int8"},
    "adapted": {"enable_lora": True, "max_loras": 4},
}
SAMPLED = {"temperature": 0.7, "top_p": 0.9}
SEEDED = SAMPLED | {"seed": 0}
TOPICS = ["a lighthouse", "bread", "the moon", "a chess game", "an old bicycle", "rain", "bees"]
FORMS = ["a story", "an essay", "a letter"]
FUNCTIONS = [colorsys.rgb_to_hls, colorsys.hsv_to_rgb, textwrap.dedent, statistics.mode]
FUNCTIONS += [fnmatch.translate, heapq._siftup, shutil.copyfile]


def chat(text):
    return f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


def unrelated(rng):
    return [words(rng, 100) for _ in range(8)], 16


def shared(rng):
    prefix = words(rng, 500)
    return [f"{prefix} {words(rng, 20)}" for _ in range(8)], 16


def streams(rng):
    tasks = [f"Write {form} about {topic}." for form in FORMS for topic in TOPICS]
    return [chat(task) for task in rng.sample(tasks, 16)], 48


def story(rng):
    return [chat(f"Write a story about {rng.choice(TOPICS)}.")], 96


def edit(rng):
    """Source code from Python's own library, with one name to change throughout."""
    code = inspect.getsource(function := rng.choice(FUNCTIONS))
    old, new = next(iter(inspect.signature(function).parameters)), rng.choice(["item", "given"])
    task = f"```python\n{code}```\nRename `{old}` to `{new}`, and write out the whole function."
    return [chat(task) + "```python\n" + code.replace(old, new).partition("\n")[0]], 160


def repeated(rng):
    """Each engine has answered it once before. See `compare`."""
    return story(rng)


def document(rng):
    return [words(rng, 512)], 1


# Each has a workload, whether only its decoding is timed, and two sides: the option and the
# baseline. A side is the name of its engine, and its sampling parameters.
COMPARISONS = {
    "caching-no-reuse": (unrelated, False, ("plain", {}), ("uncached", {})),
    "caching-shared": (shared, False, ("plain", {}), ("uncached", {})),
    "explaining": (unrelated, False, ("explaining", {}), ("plain", {})),
    "sampling": (streams, True, ("plain", SAMPLED), ("plain-2", {})),
    "drafts-edit": (edit, True, ("drafting", {}), ("plain", {})),
    "drafts-repeated": (repeated, True, ("drafting", {}), ("plain", {})),
    "drafts-story": (story, True, ("drafting", SEEDED), ("plain", SEEDED)),
    "drafts-streams": (streams, True, ("drafting", SEEDED), ("plain", SEEDED)),
    "adapters-streams": (streams, True, ("adapted", {}), ("plain", {})),
    "adapters-prefill": (document, False, ("adapted", {}), ("plain", {})),
    "int8-prefill": (document, False, ("int8", {}), ("plain", {})),
    "int8-decode": (story, True, ("int8", {}), ("plain", {})),
}


@cache
def load(model, engine):
    llm = LLM(model, **{"speculation": False} | ENGINES.get(engine, {}))
    if engine == "explaining":  # A server always has this observer.
        llm._engine.observers.append(MissTracker(llm._engine))
    return llm


@cache
def options_in_turn(llm):
    """Four adapters of rank 16, if it takes any."""
    if not llm._engine.adapters:
        return [RequestOptions()]
    with tempfile.TemporaryDirectory() as root:
        folders = [write_adapter(Path(root, str(seed)), llm, seed) for seed in range(4)]
        read = llm._processor.adapter_reader.read
        return [RequestOptions(adapter=read(folder.name, str(folder))) for folder in folders]


def compare(model, rng, workload, decoding, *sides):
    """The sides alternate step by step, so that changes in the machine's speed affect both."""
    prompts, length = workload(rng)
    spent, batches = {}, {}
    for name, sampling in rng.sample(sides, 2):  # The first to start is at a disadvantage.
        llm = load(model, name)
        llm.reset_prefix_cache()
        params = SamplingParams(**{"temperature": 0} | sampling, max_tokens=length, ignore_eos=True)
        if workload is repeated:
            llm.generate(prompts, params, use_tqdm=False)
        batches[llm._engine] = [
            llm._processor.request(prompt, params, options)
            for prompt, options in zip(prompts, cycle(options_in_turn(llm)))
        ]
        spent[llm._engine] = 0
        for request in batches[llm._engine]:
            llm._engine.submit(request)
    prefills = dict.fromkeys(spent, len(prompts))  # Those still to finish.
    while busy := [engine for engine in spent if engine.has_work]:
        engine = min(busy, key=spent.get)
        timed = not decoding or not prefills[engine]
        start = time.perf_counter()
        deltas = engine.step()
        spent[engine] += timed * (time.perf_counter() - start)
        prefills[engine] -= sum(bool(delta.prefill) for delta in deltas)
    option, baseline = (spent[load(model, name)._engine] for name, _ in sides)
    return baseline / option


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("comparisons", nargs="*", help=", ".join(COMPARISONS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    rng = random.Random(0)
    for name in arguments.comparisons or COMPARISONS:
        ratios = [
            compare(arguments.model, rng, *COMPARISONS[name]) for _ in range(arguments.rounds)
        ]
        print(
            f"{name:22}{statistics.median(ratios):7.3f}x  ({min(ratios):.3f} to {max(ratios):.3f})"
        )


if __name__ == "__main__":
    main()
