"""gpt-oss-20b's shape with random weights in MXFP4: its memory, its decoding and a follow-up turn.

    python benchmarks/gpt_oss.py FOLDER [--rounds 5]

The first run writes 14 GB to the folder. A decoding step must read the attention's weights, the
head, four experts in each layer, and the keys and values so far. Those bytes are counted as the
files have them, and compared with the rate of reading memory, which is measured between steps.
"""

import argparse
import json
import random
import resource
import statistics
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from reprise import LLM, SamplingParams
from reprise.backends.cpu.backend import CpuBackend
from reprise.backends.cpu.memory import Arena
from reprise.config import EngineConfig

LAYERS, HIDDEN, VOCAB, EXPERTS, CHOSEN, QUERIES, KEYS = 24, 2880, 201088, 32, 4, 4096, 512
HISTORY, ANSWER, QUESTION = 4000, 32, 32
CONFIG = {
    "model_type": "gpt_oss",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 64,
    "num_local_experts": EXPERTS,
    "quantization_config": {"quant_method": "mxfp4"},
}
rng = np.random.default_rng(0)


def normal(*shape):
    """Drawing billions of numbers takes minutes, so a prime number of them repeats."""
    return np.resize((0.02 * rng.standard_normal(1_048_573)).astype(np.float16), shape)


def layer_tensors():
    tensors = {"self_attn.sinks": normal(64)}
    for name in ("input_layernorm", "post_attention_layernorm"):
        tensors[f"{name}.weight"] = np.ones(HIDDEN, np.float16)
    sizes = {"self_attn.q_proj": QUERIES, "self_attn.k_proj": KEYS, "self_attn.v_proj": KEYS}
    shapes = {name: (size, HIDDEN) for name, size in (sizes | {"mlp.router": EXPERTS}).items()}
    for name, shape in (shapes | {"self_attn.o_proj": (HIDDEN, QUERIES)}).items():
        tensors |= {f"{name}.weight": normal(*shape), f"{name}.bias": normal(shape[0])}
    for name, outputs in (("gate_up_proj", 2 * HIDDEN), ("down_proj", HIDDEN)):
        blocks, at = (EXPERTS, outputs, HIDDEN // 32), f"mlp.experts.{name}"
        tensors[f"{at}_blocks"] = rng.integers(2**64, size=(*blocks, 2), dtype="u8").view("u1")
        tensors[f"{at}_scales"] = rng.integers(118, 121, blocks, np.uint8)
        tensors[f"{at}_bias"] = normal(EXPERTS, outputs)
    return tensors


def shards():
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        yield {name: normal(VOCAB, HIDDEN)}
    yield {"model.norm.weight": np.ones(HIDDEN, np.float16)}
    for layer in range(LAYERS):
        yield {f"model.layers.{layer}.{name}": own for name, own in layer_tensors().items()}


def write_model(folder):
    folder.mkdir(parents=True, exist_ok=True)
    places = {}
    for number, tensors in enumerate(shards()):
        save_file(tensors, folder / f"{number}.safetensors")
        places |= dict.fromkeys(tensors, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(CONFIG))


def step_bytes(context):
    experts = CHOSEN * 3 * HIDDEN * HIDDEN * 17 / 32
    dense = 2 * HIDDEN * (2 * QUERIES + 2 * KEYS + EXPERTS)
    cache = 2 * 2 * KEYS * (context + min(context, 128)) / 2
    return LAYERS * (experts + dense + cache) + 2 * VOCAB * HIDDEN


def tokens(count):
    return [random.randrange(VOCAB) for _ in range(count)]


def ask(llm, prompt, count):
    params = SamplingParams(temperature=1, max_tokens=count, ignore_eos=True)
    (result,) = llm.generate([prompt], params, use_tqdm=False)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if not (arguments.folder / "config.json").exists():
        write_model(arguments.folder)
    start = time.perf_counter()
    llm = LLM(
        arguments.folder, skip_tokenizer_init=True, kv_cache_memory_bytes="512M", speculation=False
    )
    loading = time.perf_counter() - start
    ask(llm, tokens(32), 2)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"Loaded in {loading:.0f} s, with at most {peak:.2f} GB")

    device, buffer, rates, shares = (
        CpuBackend(EngineConfig()).device,
        Arena().allocate(1 << 30),
        [],
        [],
    )
    buffer[:] = 1
    for _ in range(arguments.rounds):
        times = ask(llm, tokens(32), ANSWER + 1).metrics
        rates.append(ANSWER / (times.last_token_ts - times.first_token_ts))
        start = time.perf_counter()
        for _ in range(8):
            device.read(buffer)
        bandwidth = 8 * buffer.nbytes / (time.perf_counter() - start)
        shares.append(rates[-1] * step_bytes(48) / bandwidth)
    print(
        f"Decode: {statistics.median(rates):.1f} tokens/s of {step_bytes(48) / 1e9:.2f} GB each, "
        f"{statistics.median(shares):.0%} of the memory's rate "
        f"({min(shares):.0%} to {max(shares):.0%})"
    )

    first = ask(llm, history := tokens(HISTORY), ANSWER)
    turn = ask(llm, history + first.outputs[0].token_ids + tokens(QUESTION), 1)
    cold, warm = first.metrics.first_token_latency, turn.metrics.first_token_latency
    print(f"{HISTORY} tokens cold: {cold:.1f} s. The next turn: {warm:.2f} s, {cold / warm:.0f}x.")


if __name__ == "__main__":
    main()
