"""Adapters give PEFT's logprobs, in every family and on quantized weights."""

import numpy as np
import pytest

from reprise import LLM
from tests.adapters.training import logprobs, of_peft, write_adapter
from tests.models.gguf.originals import original
from tests.support import FAMILIES, tokens

SMALL_CACHE = {"enable_lora": True, "kv_cache_memory_bytes": "20M"}
QUICK = "llama", "phi3", "qwen3_5_text"
# All but the experts, their router, and what latent attention absorbs. Where there are experts,
# PEFT takes the names of an MLP's modules to mean theirs too.
ATTENTION = r"(?!.*kv_b_proj).*_attn\.\w*proj\w*"
MODULES = r"(?!.*(\.experts|router|per_layer_model|norm)).*(_proj\w*|_linear|_gate)"


@pytest.mark.parametrize(
    "family", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in FAMILIES]
)
def test_matches_peft(tiny_family, tmp_path, family):
    base, prompt = tiny_family(family), tokens(40)
    has_experts = "num_experts_per_tok" in FAMILIES[family]
    adapter = write_adapter(
        tmp_path / "a", base, target_modules=ATTENTION if has_experts else MODULES
    )
    llm, expected = LLM(base, dtype="float32", **SMALL_CACHE), of_peft(base, adapter, prompt)
    assert np.abs(logprobs(llm, adapter, prompt) - expected).mean() < 1e-4
    assert np.abs(logprobs(llm, None, prompt) - expected).mean() > 0.02


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "r": 40},
        {"rank_pattern": {"q_proj": 3}, "alpha_pattern": {"layers.1.mlp.up_proj": 20}},
        {"layers_to_transform": [1], "target_modules": ["k_proj", "down_proj"]},
    ],
    ids=str,
)
def test_follows_pefts_options_in_16_bits(tiny, tmp_path, instruction_set, options):
    adapter, prompt = write_adapter(tmp_path / "a", tiny, **options), tokens(40)
    ours = logprobs(LLM(tiny, max_lora_rank=40, **SMALL_CACHE), adapter, prompt)
    rough = instruction_set in ("neon", "portable")
    assert np.abs(ours - of_peft(tiny, adapter, prompt)).mean() < (0.03 if rough else 0.003)


@pytest.mark.parametrize("name", ["llama", pytest.param("qwen35", marks=pytest.mark.slow)])
def test_an_adapter_of_the_original_fits_its_gguf_file(ggufs, tmp_path, name):
    """llama.cpp's converter shuffles the rows of these two."""
    original(name).save_pretrained(base := tmp_path / "base")
    adapter, prompt = write_adapter(tmp_path / "a", base), tokens(40)
    expected, path = of_peft(base, adapter, prompt), ggufs / f"{name}.gguf"
    exact, rounded = (LLM(path, dtype=dtype, **SMALL_CACHE) for dtype in ("float32", "auto"))
    assert np.abs(logprobs(exact, adapter, prompt) - expected).mean() < 1e-4
    adapted, plain = (np.abs(logprobs(rounded, own, prompt) - expected) for own in (adapter, None))
    assert adapted.mean() < plain.mean() / 5


@pytest.mark.slow
def test_a_real_model_in_8_bits(small, tmp_path):
    adapter = write_adapter(tmp_path / "a", small, r=16, strength=1.5)
    llm = LLM(small, quantization="int8", max_model_len=256, **SMALL_CACHE)
    prompt = llm.get_tokenizer().encode(
        "The capital of France is Paris, and that of Italy is Rome."
    )
    expected = of_peft(small, adapter, prompt)
    adapted, plain = (
        np.abs(logprobs(llm, own, prompt) - expected).mean() for own in (adapter, None)
    )
    assert adapted < min(0.1, plain / 3)
