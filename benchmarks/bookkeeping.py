"""Time everything but the model, by running the engine on a fake one.

    python benchmarks/bookkeeping.py [MODEL]

The model supplies only its tokenizer and template.
"""

import argparse
import random
import statistics
import time
from array import array

import numpy as np

from reprise import SamplingParams
from reprise.backends.base import Outcome
from reprise.bench.workloads import words
from reprise.cache.chain import Chain
from reprise.cache.pool import BlockPool
from reprise.config import EngineConfig
from reprise.engine.engine import Engine
from reprise.engine.input_processor import InputProcessor
from reprise.engine.request import RequestOptions
from reprise.engine.scheduler import Scheduler
from reprise.engine.sequence import Sequence
from reprise.models.generation import GenerationDefaults
from reprise.models.hub import locate
from reprise.models.huggingface.tokenizer import read_tokenizer
from reprise.text.chat.conversation import Conversation

RUNNING = 256
rng = random.Random(0)


class FakeRunner:
    draws = False

    def __init__(self, step_tokens):
        self.step_tokens = step_tokens

    def copy(self, source, target):
        pass

    def launch(self, batch):
        return lambda: Outcome(np.zeros((sum(batch.num_logits), 2), np.float32))


def make_engine(tokenizer, blocks, step_tokens):
    config = EngineConfig(max_num_seqs=RUNNING)
    processor = InputProcessor(
        config, tokenizer, GenerationDefaults({}, None, frozenset()), 2**17, 2**20
    )
    return processor, Engine(
        config, FakeRunner(step_tokens), BlockPool(blocks, "hit-density"), None
    )


def random_tokens(count):
    return array("I", np.random.randint(2**17, size=count, dtype=np.uint32).tobytes())


def greedy(tokens):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)


def conversation(tokenizer):
    """From a new turn's messages to its first token."""
    processor, engine = make_engine(tokenizer, 10_000, 512)
    messages, times = [], []
    for turn in range(120):
        for role in ("assistant", "user"):
            messages.append({"role": role, "content": words(rng, 145 if turn < 100 else 5)})
        if turn < 99:
            continue
        start = time.perf_counter()
        request = processor.chat(Conversation(messages), greedy(1), RequestOptions())
        (delta,) = engine.run([request])
        times.append(1000 * (time.perf_counter() - start))
    print(
        f"A conversation with {delta.prefill.cached_tokens:,} tokens cached: "
        f"{statistics.median(times[1:]):.1f} ms a turn\n"
    )


class EngineLoad:
    """A full pool and a full batch, in which about seven requests end and begin at each step."""

    def __init__(self, blocks, waiting):
        self.processor, self.engine = make_engine(None, blocks, 2**16)
        self.fill(blocks, waiting)

    def submit(self, prompt, answer):
        self.engine.submit(
            self.processor.request(random_tokens(prompt), greedy(answer), RequestOptions())
        )

    def run(self):
        return sum(bool(delta.finish_reason) for delta in self.engine.step())

    def fill(self, blocks, waiting):
        for _ in range(blocks // 400 + 1):
            self.submit(400 * 16 - 1, 1)
            self.run()
        self.arrive(RUNNING + waiting)

    def arrive(self, count):
        # Short, because a thousand blocks have to hold them all.
        for _ in range(count):
            self.submit(8, rng.randint(20, 56))

    def step_ms(self):
        start = time.perf_counter()
        ended = self.run()
        taken = time.perf_counter() - start
        self.arrive(ended)
        return 1000 * taken


class SchedulerLoad(EngineLoad):
    """The same, on the scheduler and the cache alone."""

    def __init__(self, blocks, waiting):
        self.scheduler = Scheduler(BlockPool(blocks, "hit-density"), RUNNING, 2**16)
        self.lengths = {}
        self.fill(blocks, waiting)

    def submit(self, prompt, answer):
        sequence = Sequence(Chain(bytes(32), random_tokens(prompt), 16), logits_from=prompt - 1)
        sequence.chain.key(prompt // 16)
        self.lengths[sequence] = prompt + answer
        self.scheduler.add(sequence)

    def run(self):
        ended = 0
        for span in self.scheduler.plan().spans:
            tokens = span.sequence.chain.tokens
            tokens.append(0)
            self.scheduler.commit(span)
            if len(tokens) == self.lengths[span.sequence]:
                self.scheduler.remove(span.sequence)
                ended += 1
        return ended


def scheduling():
    cases = [(1_000, 0), (1_000_000, 0), (1_000, 10_000)]
    loads = {case: (SchedulerLoad(*case), EngineLoad(*case)) for case in cases}
    times = {load: [] for pair in loads.values() for load in pair}
    for _ in range(20):
        for load, samples in times.items():
            samples += [load.step_ms() for _ in range(20)]
    print(f"{RUNNING} running{'':22}scheduler and cache   with sampling and outputs")
    for (blocks, waiting), pair in loads.items():
        bare, whole = (statistics.median(times[load]) for load in pair)
        print(f"{blocks:9,} blocks, {waiting:6,} waiting {bare:16.2f} ms {whole:24.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    conversation(read_tokenizer(locate(parser.parse_args().model)))
    scheduling()


if __name__ == "__main__":
    main()
