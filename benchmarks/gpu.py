"""Law 1 and the speed targets on an NVIDIA GPU, with random weights in Llama-3.1-8B's shape.

    python benchmarks/gpu.py [--rounds N] [--tiny]

It runs offline from a source tree, with nothing built. `--tiny` only tries the script itself, and
needs no GPU if TRITON_INTERPRET=1 is set.
"""

import argparse
import gc
import json
import random
import signal
import statistics
import sys
import tempfile
import time
import traceback
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "src"))

from reprise import LLM, InvalidValue, SamplingParams
from reprise.backends.cuda.device import Device
from reprise.backends.cuda.ops import Tensor

SECONDS = 460
LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 16384,
    "rope_theta": 500000,
}
TINY = LLAMA | {"vocab_size": 60, "hidden_size": 32, "intermediate_size": 32}
TINY |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


class Sizes(NamedTuple):
    prefix: int = 8000
    suffix: int = 32
    answer: int = 128
    streams: int = 64
    square: int = 8192  # The side of the product that finds the GPU's limit.


class Bench:
    def __init__(self, folder, tiny, rounds):
        self.config, self.sizes = (TINY, Sizes(17, 2, 2, 2, 64)) if tiny else (LLAMA, Sizes())
        self.folder, self.rounds, self.device = folder, rounds, Device(float32=tiny)
        self.rng = random.Random(0)
        Path(folder, "config.json").write_text(json.dumps(self.config))

    def load(self, **options):
        gc.collect()
        dtype = "float32" if self.device.dtype == torch.float32 else "bfloat16"
        blocks = self.sizes.prefix // 2 + 8  # Eight prefixes.
        fixed = {"device": "cuda", "load_format": "dummy", "skip_tokenizer_init": True}
        return LLM(self.folder, dtype=dtype, num_gpu_blocks_override=blocks, **fixed | options)

    def tokens(self, count):
        return [self.rng.randrange(self.config["vocab_size"]) for _ in range(count)]

    def with_prefix(self, prefix, count):
        return [prefix + self.tokens(self.sizes.suffix) for _ in range(count)]

    def seconds(self, work, repeats=1):
        """Seconds for one call: the median of the rounds, after one to warm up."""
        times = []
        for _ in range(self.rounds + 1):
            self.device.api.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            self.device.api.synchronize()
            times.append((time.perf_counter() - start) / repeats)
        return statistics.median(times[1:])

    def random(self, *shape):
        return self.device.empty(*shape).normal_()

    def weights(self):
        """How many weights the layers have, and how many the head has."""
        config = self.config
        hidden, group = config["hidden_size"], config["num_attention_heads"]
        keys = hidden * config["num_key_value_heads"] // group
        layer = hidden * (2 * hidden + 2 * keys + 3 * config["intermediate_size"])
        return config["num_hidden_layers"] * layer, hidden * config["vocab_size"]


def ask(llm, prompts, count, **options):
    options = {"temperature": 0, "ignore_eos": True, "max_tokens": count} | options
    return llm.generate(prompts, SamplingParams(**options), use_tqdm=False)


def exactness(bench):
    """Each arrangement of the work against each prompt alone with no cache."""
    sizes, prefix = bench.sizes, bench.tokens(bench.sizes.prefix // 3 + 12)
    prompts = [prefix[: len(prefix) // part] + bench.tokens(3) for part in (1, 1, 2, 9)]
    prompts += bench.with_prefix(prefix, sizes.streams // 3)

    def answers(llm, prompts=prompts, **more):
        options = {"temperature": 0.8, "top_p": 0.9, "seed": 1, "logprobs": 5} | more
        results = ask(llm, prompts, max(2, sizes.answer // 8), **options)
        return [(result.outputs[0].token_ids, result.outputs[0].logprobs) for result in results]

    llm = bench.load(kv_offloading_size=len(prefix) / 2000)
    uncached = {"skip_reading_prefix_cache": True, "skip_writing_prefix_cache": True}
    alone = [answers(llm, [prompt], **uncached)[0] for prompt in prompts]
    yield "batched", answers(llm) == alone
    yield "cached", answers(llm) == alone
    (scored,) = ask(llm, [prompts[3] + alone[3][0]], 1, prompt_logprobs=5)
    yield "prefilled, not decoded", scored.prompt_logprobs[len(prompts[3]) :] == alone[3][1]
    pool = llm._engine.scheduler.pool
    pool.forget(pool.labels())
    yield "from host memory", answers(llm) == alone and llm._engine.counts.restored["host"] > 0
    del llm
    with tempfile.TemporaryDirectory() as cache:
        llm = bench.load(max_num_batched_tokens=len(prefix) // 4, cache_dir=cache)
        yield "chunked", answers(llm) == alone
        pool = llm._engine.scheduler.pool
        pool.forget(pool.labels())
        yield "from disk", answers(llm) == alone and llm._engine.counts.restored["disk"] > 0


def limits(bench):
    """Bytes read and written a second by a copy, and operations a second in a large product."""
    side = bench.sizes.square
    source, target = bench.random(2, 16 * side, side)
    bandwidth = 2 * source.nbytes / bench.seconds(lambda: target.copy_(source), 10)
    return bandwidth, 2 * side**3 / bench.seconds(lambda: source[:side] @ target[:side].T, 10)


def against_library(bench, llm, rows):
    """The time of our products over that of PyTorch's, on the MLP's shapes."""
    runner, hidden = llm._engine.runner, bench.config["hidden_size"]
    (mlp,), every = runner._forward.__self__.body.layers[0].feed_forwards, runner._step.all
    gate_up, down = mlp.gate_up, mlp.down.matrix
    ops, x = runner._launcher, bench.random(rows, hidden)
    every.count.fill_(rows)
    ops.max_rows[every] = rows

    def library():
        gates, ups = (x @ gate_up.weights.T).chunk(2, 1)
        return (torch.nn.functional.silu(gates) * ups) @ down.weights.T

    ours = bench.seconds(lambda: ops.linear(ops.linear(Tensor(x, every), gate_up), down), 9)
    return ours / bench.seconds(library, 9)


def transformers_rate(bench, prefix):
    """Tokens a second. Its manager is kept, so that it is as warm as we are."""
    from transformers import (
        AutoConfig,
        AutoModelForCausalLM,
        ContinuousBatchingConfig,
        GenerationConfig,
    )

    with bench.device.place:
        config = AutoConfig.from_pretrained(bench.folder)
        model = AutoModelForCausalLM.from_config(config, dtype=bench.device.dtype).eval()
    settings = GenerationConfig(max_new_tokens=bench.sizes.answer, eos_token_id=-1, do_sample=False)
    # Left alone, it sizes its buffers to the device's memory, which on a CPU takes minutes to fill.
    sizes = {} if bench.device.is_real else {"num_blocks": 16, "max_batch_tokens": 64}
    batching = {"continuous_batching_config": ContinuousBatchingConfig(**sizes)}
    for _ in range(2):
        prompts, start = bench.with_prefix(prefix, bench.sizes.streams), time.perf_counter()
        outputs = model.generate_batch(prompts, settings, persistent_manager=True, **batching)
        seconds = time.perf_counter() - start
    model.destroy_cached_continuous_batching_manager()
    tokens = sum(len(output.generated_tokens) for output in outputs.values())
    assert tokens == bench.sizes.streams * bench.sizes.answer, "transformers has failed"
    return tokens / seconds


def speed(bench):
    """Yields each figure's name, value and target."""
    sizes, config, (layers, head) = bench.sizes, bench.config, bench.weights()
    bandwidth, rate = limits(bench)
    yield "Copy", f"{bandwidth / 1e12:.2f} TB/s", ""
    yield "Matrix product", f"{rate / 1e12:.0f} TFLOP/s", ""
    llm, prefix = bench.load(), bench.tokens(sizes.prefix)

    one, many = (
        bench.seconds(lambda count=count: ask(llm, [bench.tokens(sizes.suffix)], count))
        for count in (1, sizes.answer + 1)
    )
    step = (many - one) / sizes.answer
    share = (layers + head) * bench.device.dtype.itemsize / step / bandwidth
    yield "Decode, one stream", f"{1 / step:.0f} tokens/s, {share:.0%} of the copy", "70%"

    length, depth = sizes.prefix + sizes.suffix, config["num_hidden_layers"]
    unseen = [bench.tokens(length) for _ in range(bench.rounds + 1)]
    cold = bench.seconds(lambda: ask(llm, [unseen.pop()], 1))
    # The last layer caches each token's keys and values, and does little else.
    operations = 2 * length * (layers + depth * length * config["hidden_size"]) * (1 - 1 / depth)
    share = operations / cold / rate
    yield "Cold prefill", f"{length / cold:,.0f} tokens/s, {share:.0%} of the product", "55%"
    warm = bench.seconds(lambda: ask(llm, bench.with_prefix(prefix, 1), 1))
    yield "First token on a hit", f"{1000 * warm:.1f} ms, {cold / warm:.1f}x sooner", "15x"
    shared = bench.seconds(lambda: ask(llm, bench.with_prefix(prefix, sizes.streams), sizes.answer))
    ours = sizes.streams * sizes.answer / shared
    yield f"{sizes.streams} streams, one prefix", f"{ours:,.0f} tokens/s", ""
    ratios = [against_library(bench, llm, rows) for rows in (1, sizes.square // 4)]
    yield "MLP time over PyTorch's", "{:.2f}x in decode, {:.2f}x in prefill".format(*ratios), ""

    llm = None
    gc.collect()
    bench.device.memory_bytes()  # This also frees what PyTorch has cached.
    yield "Over transformers' batching", f"{ours / transformers_rate(bench, prefix):.1f}x", "3x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    rows = []
    # When time runs out, the run is interrupted and prints what it has measured.
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(SECONDS)
    try:
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(folder, arguments.tiny, arguments.rounds)
            rows.append(("Device", bench.device.name, ""))
            checks = (
                (f"Exact {n}", "yes" if same else "NO", "yes") for n, same in exactness(bench)
            )
            for row in chain(checks, speed(bench)):
                rows.append(row)
                print(*row[:2], file=sys.stderr)
    except InvalidValue as error:
        sys.exit(str(error))
    except (Exception, KeyboardInterrupt):
        traceback.print_exc()
        rows.append(("Ran to the end", "NO", "yes"))
    for name, measured, target in [("\n" + " " * 30, "Measured", "Target"), *rows]:
        print(f"{name:30}{measured:44}{target}")
    sys.exit(any(measured == "NO" for _, measured, _ in rows))


if __name__ == "__main__":
    main()
