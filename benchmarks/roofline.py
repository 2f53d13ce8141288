"""Measure this machine's two limits, and the share of them that each kind of step reaches.

    python benchmarks/roofline.py [MODEL] [--quantization int8] [--kv-cache-dtype fp8]

The model is a dense one whose layers are all alike.

The limits are the rate of the kernels' own multiply instruction, from registers, and the rate of
reading memory. A step's limit is the longer of the times that these allow it. Limits and steps
take turns, and each figure is the median of its rounds. Set REPRISE_CPU_ISA to measure other
kernels.
"""

import argparse
import statistics
import time
from collections import defaultdict
from functools import partial

import numpy as np

from reprise.backends.base import Batch
from reprise.backends.cpu import _native
from reprise.backends.cpu.backend import CpuBackend
from reprise.backends.cpu.memory import Arena
from reprise.config import EngineConfig
from reprise.models.hub import open_model
from reprise.models.reader import read_decoder

BLOCK = EngineConfig.block_size
CHUNK = 512
# For each step: sequences, new tokens in each, tokens of shared context, and of private context.
STEPS = {
    "prefill a chunk at 0": (1, CHUNK, 0, 0),
    "prefill a chunk at 1536": (1, CHUNK, 0, 1536),
    "32 tokens at 2000": (1, 32, 0, 2000),
    "decode 1 at 2000": (1, 1, 0, 2000),
    "decode 3 at 600 + 300": (3, 1, 608, 300),
    "decode 8 at 400": (8, 1, 0, 400),
    "decode 16 at 1500 + 70": (16, 1, 1504, 70),
}


def make_batch(sequences, count, shared, own, vocab_size):
    start = shared + own
    common = list(range(shared // BLOCK))
    each = -(-(start + count) // BLOCK) - len(common)
    tables = [common + [len(common) + i * each + j for j in range(each)] for i in range(sequences)]
    return Batch(
        tokens=np.random.default_rng(0).integers(vocab_size, size=sequences * count),
        starts=[start] * sequences,
        counts=[count] * sequences,
        num_logits=[1] * sequences,
        table_sizes=[len(table) for table in tables],
        tables=[[block for table in tables for block in table]],
    )


def multiply_adds(spec, sequences, count, shared, own):
    """In weights and in attention. Only rows with logits go through the last layer and the head."""
    (shape,) = spec.cache.groups
    keys = shape.heads * shape.head_dim
    queries, layers, context = shape.group * keys, shape.layers, shared + own + (count + 1) / 2
    rows = sequences * (count * (layers - 1) + 1)
    weights = sequences * count * layers * (queries + 2 * keys) + sequences * spec.vocab_size
    weights += rows * (queries + 3 * spec.layers[0].mlp_size)
    return weights * spec.hidden_size, rows * 2 * queries * context


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    source = open_model(arguments.model)
    spec = source.spec()
    config = EngineConfig(
        quantization=arguments.quantization, kv_cache_dtype=arguments.kv_cache_dtype
    )
    backend = CpuBackend(config, spec.quantization)
    products = _native.MatrixFormat.int8 if spec.quantization else backend.matrix_format
    spin = partial(backend.device.spin, products, 500)
    # Attention is 16-bit whatever the weights are.
    half_spin = partial(backend.device.spin, _native.MatrixFormat.half, 500)
    runner = backend.compile(
        read_decoder(spec, source.checkpoint(), backend).forward, spec.cache, 256, 256 * BLOCK
    )
    buffer = Arena().allocate(1 << 30)
    buffer[:] = 1
    for start in range(0, 256 * BLOCK, CHUNK):  # Fills every block with real keys and values.
        runner.run(make_batch(1, CHUNK, 0, start, spec.vocab_size))

    rates, rows = defaultdict(list), defaultdict(list)
    operations, half_operations = spin(), half_spin()
    for _ in range(arguments.rounds):
        for name, step in STEPS.items():
            multiply = operations / seconds(spin)
            attend = half_operations / seconds(half_spin)
            read = buffer.nbytes / seconds(backend.device.read, buffer)
            rates["multiply"].append(multiply)
            rates["read"].append(read)

            batch, before = make_batch(*step, spec.vocab_size), runner.program.seconds
            taken = seconds(runner.run, batch)
            spent = {kind: runner.program.seconds[kind] - before[kind] for kind in before}
            in_weights, in_attention = multiply_adds(spec, *step)
            kv_bytes = len(set(batch.tables[0])) * runner.layout.whole
            computing = in_weights / multiply + in_attention / attend
            reading = (backend.weights.used + kv_bytes) / read
            parts = [taken, spent["linear"], spent["attend"], computing, reading]
            rows[name].append([*(1000 * x for x in parts), 100 * max(computing, reading) / taken])

    print(f"{arguments.model} on {backend}")
    print(f"Multiply: {2 * statistics.median(rates['multiply']) / 1e9:.0f} GOP/s")
    print(f"Read: {statistics.median(rates['read']) / 1e9:.1f} GB/s\n")
    columns = ["step ms", "products", "attention", "multiply", "read", "% of limit"]
    print(f"{'':26}" + "".join(f"{column:>11}" for column in columns))
    for name, samples in rows.items():
        print(f"{name:26}" + "".join(f"{x:11.1f}" for x in np.median(samples, axis=0)))


if __name__ == "__main__":
    main()
