"""The stages of benchmarks/gpu.py. Each yields rows: a name, what was measured, and its target."""

import gc
import json
import logging
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import torch
from gpu_shapes import SHAPES, TINY, FourBitCheckpoint, active_weights

from reprise import LLM, SamplingParams
from reprise.backends.cuda.device import Device
from reprise.backends.cuda.step import Tensor
from reprise.bench.launch import launch
from reprise.bench.workloads import words
from reprise.engine import loader
from reprise.files import user_cache_folder

ROOT = Path(__file__).parents[1]
CHECKED_LAYERS = 4  # Enough for every kind of layer, and few enough for all checks to share a GPU.


class Sizes(NamedTuple):
    prefix: int = 8000
    suffix: int = 32
    answer: int = 128
    streams: int = 64
    square: int = 8192  # The side of the product that finds the GPU's limit.


class Bench:
    def __init__(self, folder, kind, rounds, tiny):
        self.folder, self.kind, self.rounds, self.tiny = folder, kind, rounds, tiny
        self.config = SHAPES[kind] | {"max_position_embeddings": 16384} | (TINY if tiny else {})
        self.sizes = Sizes(17, 2, 2, 2, 64) if tiny else Sizes()
        self.device, self.rng = Device(float32=tiny), random.Random(0)
        self.dtype = "float32" if tiny else "bfloat16"
        if kind == "4-bit":
            loader.DummyCheckpoint = FourBitCheckpoint
        self.save_config()

    def save_config(self):
        Path(self.folder, "config.json").write_text(json.dumps(self.config))

    def load(self, **options):
        gc.collect()
        blocks = self.sizes.prefix // 2 + 8  # Eight prefixes.
        fixed = {"device": "cuda", "load_format": "dummy", "skip_tokenizer_init": True}
        fixed["speculation"] = False  # Random weights repeat themselves.
        return LLM(self.folder, dtype=self.dtype, num_gpu_blocks_override=blocks, **fixed | options)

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

    def share(self, name, value):
        """For a later stage to compare with."""
        user_cache_folder().mkdir(parents=True, exist_ok=True)
        (user_cache_folder() / name).write_text(str(value))

    def over(self, name, value):
        """What an earlier stage has shared, as a multiple of the value."""
        path = user_cache_folder() / name
        return f"{float(path.read_text()) / value:.2f}x" if path.exists() else "needs speed:dense"


def ask(llm, prompts, count, **options):
    options = {"temperature": 0, "ignore_eos": True, "max_tokens": count} | options
    return llm.generate(prompts, SamplingParams(**options), use_tqdm=False)


def verdict(passes):
    return "yes" if passes else "NO", "yes"


def tests(bench):
    """Those that need no model, and so none of the project's other fixtures."""
    folder = ROOT / "tests/backends/cuda"
    files = [folder / "test_kernels.py", folder / "test_products.py"]
    options = [
        "--confcutdir",
        folder,
        "--tb=short",
        "--continue-on-collection-errors",
        *(["-k", "cap"] if bench.tiny else ["-n", "8"]),
    ]
    command = [sys.executable, "-m", "pytest", *files, *options]
    yield (
        "The kernels' tests pass",
        *verdict(not subprocess.call(command, cwd=ROOT, stdout=sys.stderr)),
    )


def exact(bench):
    """The start's own check, and then each arrangement against each prompt alone with no cache."""
    bench.config["num_hidden_layers"] = 1 if bench.tiny else CHECKED_LAYERS
    bench.save_config()
    sizes, prefix = bench.sizes, bench.tokens(bench.sizes.prefix // 3 + 12)
    prompts = [prefix[: len(prefix) // part] + bench.tokens(3) for part in (1, 1, 2, 9)]
    prompts += bench.with_prefix(prefix, sizes.streams // 3)

    def answers(llm, prompts=prompts, **more):
        options = {"temperature": 0.8, "top_p": 0.9, "seed": 1, "logprobs": 5} | more
        results = ask(llm, prompts, max(2, sizes.answer // 8), **options)
        return [(result.outputs[0].token_ids, result.outputs[0].logprobs) for result in results]

    def restored(llm, tier):
        pool = llm._engine.scheduler.pool
        pool.forget(pool.labels())
        return answers(llm) == alone and llm._engine.counts.restored[tier] > 0

    start, llm = time.perf_counter(), bench.load(kv_offloading_size=len(prefix) / 2000)
    yield "Started, with its check", f"{time.perf_counter() - start:.0f} s", ""
    uncached = {"skip_reading_prefix_cache": True, "skip_writing_prefix_cache": True}
    alone = [answers(llm, [prompt], **uncached)[0] for prompt in prompts]
    yield "The same batched", *verdict(answers(llm) == alone)
    yield "The same cached", *verdict(answers(llm) == alone)
    (scored,) = ask(llm, [prompts[3] + alone[3][0]], 1, prompt_logprobs=5)
    yield "The same prefilled", *verdict(scored.prompt_logprobs[len(prompts[3]) :] == alone[3][1])
    yield "The same from host memory", *verdict(restored(llm, "host"))
    del llm
    with tempfile.TemporaryDirectory() as cache:
        llm = bench.load(max_num_batched_tokens=len(prefix) // 4, cache_dir=cache)
        yield "The same chunked", *verdict(answers(llm) == alone)
        yield "The same from disk", *verdict(restored(llm, "disk"))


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
    gate_up, down = mlp.gate_up.matrix, mlp.down.matrix
    ops, x, inner = runner._launcher, bench.random(rows, hidden), bench.config["intermediate_size"]
    first, second = bench.random(2 * inner, hidden), bench.random(hidden, inner)
    every.count.fill_(rows)
    ops.max_rows[every] = rows

    def library():
        gates, ups = (x @ first.T).chunk(2, 1)
        return (torch.nn.functional.silu(gates) * ups) @ second.T

    ours = bench.device.seconds(lambda: ops.linear(ops.linear(Tensor(x, every), gate_up), down))
    return ours / bench.device.seconds(library)


def profile(name, work):
    """The kernels that take the most time, and how much of the time any kernel runs."""
    if not torch.cuda.is_available():
        return
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        start = time.perf_counter()
        work()
        microseconds = 1e6 * (time.perf_counter() - start)
    events = sorted(profiler.key_averages(), key=lambda event: -event.self_device_time_total)
    busy = sum(event.self_device_time_total for event in events)
    yield f"{name}: the GPU is busy", f"{busy / microseconds:.0%}", ""
    for event in events[:6]:
        spent = event.self_device_time_total
        each = f"{event.count:,} of {spent / event.count:,.1f} µs"
        yield f"  {event.key:.40}", f"{spent / microseconds:.0%}, {each}", ""


def speed(bench):
    sizes, (layers, head) = bench.sizes, active_weights(bench.config)
    bandwidth, rate = limits(bench)
    yield bench.device.name, f"copies {bandwidth / 1e12:.2f} TB/s, {rate / 1e12:.0f} TFLOP/s", ""
    llm = bench.load()

    def decode(count):
        return ask(llm, [bench.tokens(sizes.suffix)], count)

    one, many = (bench.seconds(lambda n=n: decode(n)) for n in (1, sizes.answer + 1))
    step = (many - one) / sizes.answer
    if bench.kind == "4-bit":
        yield "Decode, one stream", f"{1 / step:.0f} tokens/s", ""
        yield "Decode over 16 bits", bench.over("step", step), "2x"
    else:
        share = (layers + head) * bench.device.dtype.itemsize / step / bandwidth
        target = "80%" if bench.kind == "dense" else "60%"
        yield "Decode, one stream", f"{1 / step:.0f} tokens/s, {share:.0%} of the copy", target
    yield from profile("Decode", lambda: decode(sizes.answer // 2))

    length, depth = sizes.prefix + sizes.suffix, bench.config["num_hidden_layers"]
    unseen = [bench.tokens(length) for _ in range(bench.rounds + 2)]
    cold = bench.seconds(lambda: ask(llm, [unseen.pop()], 1))
    queries = bench.config["num_attention_heads"] * bench.config.get("head_dim", 128)
    # The last layer caches each token's keys and values, and does little else.
    share = 2 * length * (layers + depth * length * queries) * (1 - 1 / depth) / cold / rate
    target = "65%" if bench.kind == "dense" else ""
    yield "Cold prefill", f"{length / cold:,.0f} tokens/s, {share:.0%} of the product", target
    yield from profile("Prefill", lambda: ask(llm, [unseen.pop()], 1))
    if bench.kind == "dense":
        bench.share("step", step)
        yield from reuse(bench, llm, cold)


def reuse(bench, llm, cold):
    sizes, prefix = bench.sizes, bench.tokens(bench.sizes.prefix)
    warm = bench.seconds(lambda: ask(llm, bench.with_prefix(prefix, 1), 1))
    yield "First token on a hit", f"{1000 * warm:.1f} ms, {cold / warm:.1f}x sooner", "20x"

    def streams():
        return ask(llm, bench.with_prefix(prefix, sizes.streams), sizes.answer)

    bench.share("streams", ours := sizes.streams * sizes.answer / bench.seconds(streams))
    yield f"{sizes.streams} streams, one prefix", f"{ours:,.0f} tokens/s", ""
    yield from profile("Streams", streams)
    for rows in 1, sizes.streams, sizes.square // 4:
        ratio = against_library(bench, llm, rows)
        yield f"Products of {rows} rows over PyTorch's time", f"{ratio:.2f}x", "at most 1.1x"


def server(bench):
    """`reprise bench` on a real server, whose start reuses the last stage's check."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    size = bench.config["vocab_size"]
    known = [*sorted(set(words(bench.rng, 9999).split())), *map("w{}".format, range(size))]
    tokenizer = Tokenizer(models.WordLevel(dict(zip(known, range(size), strict=False)), known[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(f"{bench.folder}/tokenizer.json")
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    Path(bench.folder, "chat_template.jinja").write_text(template)

    flags = "--device", "cuda", "--load-format", "dummy", "--dtype", bench.dtype
    start, small = time.perf_counter(), "--workloads no-reuse --prefix-tokens 4 --output-tokens 1"
    with launch(bench.folder, *flags, *["--kv-cache-memory-bytes=1M"] * bench.tiny) as served:
        yield "A later start, with the weights", f"{time.perf_counter() - start:.0f} s", "15 s more"
        command = [sys.executable, "-m", "reprise", "bench", served.url, "--json"]
        report = subprocess.check_output(command + small.split() * bench.tiny)
    for own in json.loads(report)["results"]:
        first, rate = own["first_token_ms"]["p50"], own["output_tokens_per_s"]
        yield (
            own["workload"],
            f"{first:,.0f} ms, {rate:,.0f} tokens/s, {own['hit_rate']:.0%} hit",
            "",
        )


def transformers(bench):
    """Its continuous batching. The manager is kept, so that it is as warm as we are."""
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
    prefix = bench.tokens(bench.sizes.prefix)
    for _ in range(2):
        prompts, start = bench.with_prefix(prefix, bench.sizes.streams), time.perf_counter()
        outputs = model.generate_batch(prompts, settings, persistent_manager=True, **batching)
        seconds = time.perf_counter() - start
    model.destroy_cached_continuous_batching_manager()
    tokens = sum(len(output.generated_tokens) for output in outputs.values())
    assert tokens == bench.sizes.streams * bench.sizes.answer, "transformers has failed"
    yield f"{bench.sizes.streams} streams, one prefix", f"{tokens / seconds:,.0f} tokens/s", ""
    yield "Reprise over that", bench.over("streams", tokens / seconds), "3x"


def main(stage, rounds, tiny=False):
    name, _, kind = stage.partition(":")
    work = {own.__name__: own for own in (tests, exact, speed, server, transformers)}[name]
    logging.basicConfig(level=logging.INFO)
    rows = sys.stdout
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        for row in work(Bench(folder, kind or "dense", int(rounds), bool(tiny))):
            print(json.dumps(row), file=rows, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
