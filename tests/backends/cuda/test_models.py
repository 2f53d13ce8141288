"""Each kind of model and of file: that it is right, and that it keeps law 1."""

from functools import partial

import numpy as np
import pytest

from reprise import LLM
from reprise.backends.cuda import step
from tests.adapters import training
from tests.adapters.training import of_peft, write_adapter
from tests.models.gguf.files import rewritten
from tests.models.oracle import errors, oracle
from tests.models.quantizing import CHECKPOINTS
from tests.pictures.drawing import asking, drawn
from tests.pooling.models import write_decoder, write_roberta
from tests.pooling.texts import RERANKER
from tests.support import FAMILIES, answers, ask, greedy, tokens, write_model

CUDA = {"device": "cuda", "dtype": "float32", "num_gpu_blocks_override": 60}
slow = partial(pytest.param, marks=pytest.mark.slow)
# The interpreter takes milliseconds for each program, so these are smaller still than the CPU's.
FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
LATENT_HEADS = FEW_HEADS | {"num_key_value_heads": 2}
KINDS = {
    "llama": FEW_HEADS | {"num_hidden_layers": 1},
    "gemma4_text": FEW_HEADS
    | {"num_hidden_layers": 3, "num_kv_shared_layers": 1, "sliding_window": 20}
    | {"layer_types": ["sliding_attention", "full_attention", "full_attention"]},
    "gpt_oss": FEW_HEADS | {"sliding_window": 20},
    "qwen3_5_moe_text": FEW_HEADS
    | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_value_head_dim": 20},
    "deepseek_v3": LATENT_HEADS | {"num_hidden_layers": 2},
}


def logprobs(llm, prompt):
    (result,) = ask(llm, [prompt], greedy(1, prompt_logprobs=0))
    rows = zip(prompt, result.prompt_logprobs, strict=True)
    return np.array([row[token].logprob for token, row in rows if row])


@pytest.mark.parametrize("family", [name if name == "llama" else slow(name) for name in FAMILIES])
def test_matches_transformers(tmp_path, family):
    own = FAMILIES[family]
    heads = LATENT_HEADS if "kv_lora_rank" in own else FEW_HEADS
    window = {"sliding_window": 4} if "sliding_window" in own else {}
    folder = write_model(tmp_path, family, **heads | window)
    assert errors(folder, tokens(7), **CUDA)[0] < 1e-4


def test_scores_grow_past_the_original_context(tmp_path):
    rope = FAMILIES["ministral3"]["rope_parameters"] | {"original_max_position_embeddings": 12}
    folder = write_model(tmp_path, "ministral3", **KINDS["llama"], rope_parameters=rope)
    assert errors(folder, tokens(26), **CUDA)[0] < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["wide.gguf", "gpt-oss.gguf", "deepseek-v3.gguf", "gptq-3-act-order-zeros", "awq"]
)
def test_a_quantized_file_matches_the_cpu(ggufs, name):
    path, prompt = (ggufs if name.endswith(".gguf") else CHECKPOINTS) / name, tokens(5)
    ours, theirs = (LLM(path, **CUDA | {"device": own}) for own in ("cuda", "cpu"))
    assert np.abs(logprobs(ours, prompt) - logprobs(theirs, prompt)).max() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_an_8_bit_cache_costs_about_what_bfloat16_does(tmp_path, family):
    folder = write_model(tmp_path, family, **KINDS[family])
    ours, theirs = errors(folder, tokens(20), **CUDA, kv_cache_dtype="fp8")
    assert 1e-4 < ours < 2 * theirs


def check_every_arrangement(path, folder, monkeypatch, **options):
    """Each prompt alone, against batched in chunks, cached, restored, and prefilled."""
    load, params = partial(LLM, path, **CUDA | options), greedy(2, temperature=0.9, seed=1)
    prompts = [tokens(37)[:cut] + tokens(2, cut) for cut in (37, 3)]
    llm = load(enable_prefix_caching=False, max_num_seqs=1, block_size=32)
    alone = ask(llm, prompts, params)
    (decoded,) = alone[1].outputs
    (scored,) = ask(llm, [prompts[1] + decoded.token_ids], greedy(1, prompt_logprobs=5))
    assert scored.prompt_logprobs[len(prompts[1]) :] == decoded.logprobs

    monkeypatch.setattr(step, "PARTS", 9)  # Too few for every row to be split.
    llm = load(max_num_batched_tokens=16, cache_dir=folder / "cache")
    together, again = ask(llm, prompts, params), ask(llm, prompts, params)
    restarted = ask(load(cache_dir=folder / "cache"), prompts[:1], params)
    assert [result.num_cached_tokens for result in again + restarted] == [38, 4, 32]
    assert answers(together) == answers(again) == answers(alone)
    assert answers(restarted) == answers(alone[:1])


@pytest.mark.parametrize(
    ("family", "kv_cache_dtype"),
    [
        ("llama", "fp8"),
        slow("deepseek_v3", "fp8"),
        *(slow(name, "auto") for name in KINDS if name != "llama"),
    ],
)
def test_a_hit_changes_nothing(tmp_path, family, kv_cache_dtype, monkeypatch):
    path = write_model(tmp_path / "model", family, **KINDS[family])
    check_every_arrangement(path, tmp_path, monkeypatch, kv_cache_dtype=kv_cache_dtype)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), [("wide", None), ("qwen3moe", "MXFP4")])
def test_a_hit_changes_nothing_in_a_quantized_file(ggufs, tmp_path, name, kind, monkeypatch):
    path = ggufs / f"{name}.gguf"
    path = rewritten(path, tmp_path / path.name, kind=kind) if kind else path
    check_every_arrangement(path, tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4-two-way", "qwen3-vl"])
def test_pictures_match_the_cpu_and_keep_law_1(seeing, name):
    """Between them, these have each operation of a tower, and each way to feed a decoder."""
    small = {"max_soft_tokens": 4, "min_pixels": 16, "max_pixels": 300}
    load, question = (
        partial(LLM, seeing(name), **CUDA, mm_processor_kwargs=small),
        asking(drawn(20, 12), "?"),
    )

    def chat(llm):
        return llm.chat(question, greedy(2, prompt_logprobs=0), use_tqdm=False)[0]

    ours, on_cpu = chat(load()), chat(load(device="cpu"))
    rows = (own.prompt_logprobs[1:] + own.outputs[0].logprobs for own in (ours, on_cpu))
    scores, expected = ([score.logprob for row in own for score in row.values()] for own in rows)
    assert scores == pytest.approx(expected, abs=1e-3)
    assert answers([chat(load(max_num_batched_tokens=3))]) == answers([ours])


@pytest.mark.slow
def test_adapters_match_peft_and_share_a_batch(tmp_path):
    base = write_model(tmp_path / "base", "llama", **KINDS["llama"])
    first, second = (write_adapter(tmp_path / str(n), base, n, r=3 + n) for n in range(2))
    llm, prompt = LLM(base, enable_lora=True, max_loras=2, **CUDA), tokens(7)
    assert (
        np.abs(training.logprobs(llm, first, prompt) - of_peft(base, first, prompt)).mean() < 1e-4
    )
    each = [first, None, second]
    together = llm.generate([prompt] * 3, greedy(2), use_tqdm=False, lora_request=each)
    assert llm.reset_prefix_cache()
    alone = [llm.generate([prompt], greedy(2), use_tqdm=False, lora_request=a)[0] for a in each]
    assert answers(together) == answers(alone)
    assert np.abs(logprobs(llm, prompt) - oracle(base, tuple(prompt))).mean() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["encoder", "embedder", "classifier"])
def test_pooling_matches_the_cpu_in_any_batch(tmp_path, small, kind):
    is_encoder = kind == "encoder"
    model = (
        write_roberta(tmp_path, RERANKER) if is_encoder else write_decoder(tmp_path, small, kind)
    )
    options = CUDA | {"enable_prefix_caching": False, "chat_template": "{{ '' }}"}
    gpu, cpu, texts = LLM(model, **options), LLM(model, **options | {"device": "cpu"}), ["a b", "c"]

    def scores(llm, documents):
        return [own.outputs.score for own in llm.score("d", documents, use_tqdm=False)]

    assert scores(gpu, texts) == [scores(gpu, text)[0] for text in texts]
    assert scores(gpu, texts) == pytest.approx(scores(cpu, texts), abs=1e-4)
