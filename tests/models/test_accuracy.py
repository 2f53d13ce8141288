"""Against transformers in float32, with its own bfloat16 run as the yardstick."""

import json
from functools import cache

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from reprise import LLM
from tests.support import FAMILIES, altered, answers, ask, greedy, tokens, write_model

TEXT = """The river rises in the hills to the north and runs for two hundred miles before it meets
the sea. For most of that way it is slow and brown, and the towns on its banks grew up around mills
and ferries. In 1874 a flood carried off eleven bridges in one night. The engineers who rebuilt them
chose iron over stone, which the newspapers called reckless, but nine of the eleven still stand.

def mean(values):
    return sum(values) / len(values)
"""


# With more threads, the oracle's own error differs from run to run.
torch.set_num_threads(1)


@cache
def oracle(folder, prompt, dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager"
    )
    with torch.no_grad():
        logits = model(torch.tensor([prompt])).logits[0, :-1].float()
    return logits.log_softmax(-1)[range(len(logits)), prompt[1:]].numpy()


def errors(folder, prompt, **options):
    """Our mean logprob error, and that of transformers in bfloat16."""
    (result,) = ask(LLM(folder, **options), [prompt], greedy(1, prompt_logprobs=0))
    ours = [row[t].logprob for t, row in zip(prompt, result.prompt_logprobs, strict=True) if row]
    exact, rough = oracle(folder, tuple(prompt)), oracle(folder, tuple(prompt), torch.bfloat16)
    return np.abs(ours - exact).mean(), np.abs(rough - exact).mean()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(tiny_family, family, instruction_set):
    ours, theirs = errors(tiny_family(family), tokens(300))
    assert ours <= theirs
    assert errors(tiny_family(family), tokens(300), dtype="float32")[0] < 1e-4


def test_real_weights(small, small_llm, instruction_set):
    prompt = small_llm.get_tokenizer().encode(TEXT)
    ours, theirs = errors(small, prompt)
    assert ours <= theirs
    assert errors(small, prompt, dtype="float32")[0] < 1e-4
    assert errors(small, prompt, quantization="int8")[0] < 0.1


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_sharded_checkpoints_in_other_precisions(tmp_path, dtype):
    folder = write_model(tmp_path, "qwen2", dtype=dtype, shard="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert errors(folder, tokens(40), dtype="float32")[0] < 1e-4


def test_linear_rope_scaling(tmp_path):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}
    folder = write_model(tmp_path, "llama", rope_parameters=rope)
    assert errors(folder, tokens(100), dtype="float32")[0] < 1e-4


def test_rope_as_transformers_4_wrote_it(tiny, tmp_path):
    rope = json.loads((tiny / "config.json").read_text())["rope_parameters"]
    theta = rope.pop("rope_theta")
    old = altered(tiny, tmp_path, rope_parameters=None, rope_scaling=rope, rope_theta=theta)
    assert answers(ask(LLM(old), [tokens(99)])) == answers(ask(LLM(tiny), [tokens(99)]))
