"""What many tests need."""

import json
import random
import shutil

import pytest
import torch

from reprise import SamplingParams

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

# No size is a multiple of a vector or a tile, so every ragged edge is crossed.
_TINY = {
    "vocab_size": 300,
    "hidden_size": 72,
    "intermediate_size": 300,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": None,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
FAMILIES = {
    "llama": {"rope_parameters": _LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 150, "head_dim": 40},
    "qwen2": {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1},
    "qwen3": {"head_dim": 128, "tie_word_embeddings": True},
}


def write_model(folder, family, *, seed=0, dtype="bfloat16", shard="1GB", **options):
    """A tiny model as transformers saves it, in which every weight matters."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **_TINY | FAMILIES[family] | options)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            spread = 0.2 if weight.ndim == 1 else 1.5 * weight.shape[1] ** -0.5
            weight.normal_(float("norm" in name), spread)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    return folder


def altered(model, folder, name="config.json", **changes):
    """A copy of a model with some values of one JSON file changed."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    path = folder / name
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
    return folder


def tokens(count, seed=0):
    rng = random.Random(seed)
    return [rng.randrange(20, 300) for _ in range(count)]


def greedy(max_tokens=8, **more):
    options = {"temperature": 0, "logprobs": 5, "ignore_eos": True}
    return SamplingParams(max_tokens=max_tokens, **options | more)


def ask(llm, prompts, params=None):
    return llm.generate(prompts, params or greedy(), use_tqdm=False)


def answers(results):
    """All that law 1 holds fixed."""
    return [[(o.token_ids, o.text, o.logprobs) for o in result.outputs] for result in results]


# Text that a terminal, Rich or a browser would obey.
HOSTILE = "\x1b[2J[bold]<script>document.title=1</script><img src=x onerror=f()>\x9b\u202e"
