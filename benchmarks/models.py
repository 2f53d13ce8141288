"""Each kind of model beside transformers in bfloat16, with random weights in a real model's shape.

    python benchmarks/models.py [KIND ...] [--rounds N]

The two take turns in one process, with the same threads, and each figure is a median of rounds.
A follow-up turn adds a question to the history and the answer to it. It needs 6 GB of memory.
"""

import argparse
import random
import statistics
import tempfile
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

from reprise import LLM, SamplingParams
from reprise.backends.cpu.machine import usable_cores
from reprise.config import EngineConfig

PROMPT, ANSWER, HISTORY, QUESTION = 1000, 32, 4000, 32
COMMON = {"tie_word_embeddings": True, "max_position_embeddings": 8192, "eos_token_id": None}
SHAPES = {
    # Gemma 3 1B
    "window": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "sliding_window": 512,
    },
    # Granite 3.1 1B-A400M, since no Qwen3-MoE is this small
    "experts": {
        "model_type": "qwen3_moe",
        "vocab_size": 49152,
        "hidden_size": 1024,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_experts": 32,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "norm_topk_prob": True,
    },
    # Qwen3.5 0.8B
    "recurrent": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    # DeepSeek-V2-Lite, with 8 of its 27 layers and 8 of its 64 experts
    "latent": {
        "model_type": "deepseek_v2",
        "hidden_size": 2048,
        "intermediate_size": 10944,
        "num_hidden_layers": 8,
        "num_attention_heads": 16,
        "q_lora_rank": None,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1408,
    },
}
rng = random.Random(0)


def tokens(count):
    return [rng.randrange(10, 40000) for _ in range(count)]


def ours(llm, prompt, count):
    """Seconds to the first token, seconds from there to the last, and the answer."""
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    start = time.monotonic()
    (result,) = llm.generate([prompt], params, use_tqdm=False)
    first, last = result.metrics.first_token_ts, result.metrics.last_token_ts
    return first - start, last - first, result.outputs[0].token_ids


@torch.inference_mode()
def theirs(model, prompt, count):
    """A bare loop, which is quicker than `generate`."""
    ids, cache, times = torch.tensor([prompt]), None, [time.monotonic()]
    for _ in range(count):
        output = model(ids, cache=cache, use_cache=True, logits_to_keep=1)
        ids, cache = output.logits.argmax(-1), output.cache
        times.append(time.monotonic())
    return times[1] - times[0], times[-1] - times[1]


def race(kind, rounds):
    config = AutoConfig.for_model(**SHAPES[kind] | COMMON)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        llm = LLM(
            folder,
            device="cpu",
            skip_tokenizer_init=True,
            kv_cache_memory_bytes="1G",
            speculation=False,
        )
    ours(llm, tokens(PROMPT), 2), theirs(model, tokens(PROMPT), 2)

    samples = []
    for _ in range(rounds):
        prompt, history = tokens(PROMPT), tokens(HISTORY - ANSWER)
        prefill, decode, _ = ours(llm, prompt, ANSWER + 1)
        their_prefill, their_decode = theirs(model, prompt, ANSWER + 1)
        answer = ours(llm, history, ANSWER)[2]
        turn = history + answer + tokens(QUESTION)
        warm = ours(llm, turn, 1)[0]
        llm.reset_prefix_cache()
        cold = ours(llm, turn, 1)[0]
        samples.append(
            [
                *(PROMPT / prefill, PROMPT / their_prefill, their_prefill / prefill),
                *(ANSWER / decode, ANSWER / their_decode, their_decode / decode),
                *(1000 * warm, 1000 * cold, cold / warm),
            ]
        )
    row = "{:7.0f} {:7.0f} {:6.2f}x | {:6.1f} {:6.1f} {:6.2f}x | {:6.0f} {:7.0f} {:6.1f}x"
    medians = map(statistics.median, zip(*samples, strict=True))
    print(f"{kind:10} {model.num_parameters() / 1e9:.2f}B |{row.format(*medians)}", flush=True)
    if kind == "latent":
        heads = config.num_hidden_layers * config.num_attention_heads
        expanded = 2 * heads * (config.qk_head_dim + config.v_head_dim)
        held = llm._engine.runner.layout.whole / EngineConfig.block_size
        print(
            f"{'':18}The cache holds {expanded / held:.1f} times the tokens that its heads would."
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(SHAPES))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    logging.disable_progress_bar()
    torch.set_num_threads(usable_cores())
    print(f"{'':17}|{'Prefill, tokens/s':^24}|{'Decode, tokens/s':^23}|{'Follow-up, ms':^23}")
    print(f"{'':17}|   ours  theirs{'':9}|   ours theirs{'':9}|   warm    cold")
    for kind in arguments.kinds or SHAPES:
        race(kind, arguments.rounds)


if __name__ == "__main__":
    main()
