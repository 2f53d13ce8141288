"""Law 1: a hit changes nothing, and neither does anything else about how the work is arranged."""

from functools import partial

import pytest

from reprise import LLM
from tests.support import EACH_FAMILY, RECURRENT_FAMILIES, answers, ask, greedy, tokens

PREFIX = tokens(277)
PROMPTS = [PREFIX[:cut] + tokens(9, cut) for cut in (277, 276, 256, 130, 7)] + [[5]]
PARAMS = [
    greedy(20) if seed % 2 else greedy(20, temperature=0.9, top_p=0.95, seed=seed, n=2)
    for seed in range(len(PROMPTS))
]
PRECISIONS = {"16": {}, "32": {"dtype": "float32"}, "8": {"quantization": "int8"}}


def one_by_one(llm, prompts=PROMPTS, params=PARAMS):
    return [ask(llm, [prompt], chosen)[0] for prompt, chosen in zip(prompts, params, strict=False)]


def check_every_arrangement(load, monkeypatch):
    """Law 1 for any threads, chunks and blocks, and for decoding. Returns the last LLM."""
    expected = answers(one_by_one(load(enable_prefix_caching=False)))
    for threads, chunk, block in ("1", 7, 16), ("3", 100, 48), ("2", 2048, 128):
        monkeypatch.setenv("REPRISE_CPU_THREADS", threads)
        llm = load(max_num_batched_tokens=chunk, block_size=block)
        assert answers(ask(llm, PROMPTS, PARAMS)) == answers(one_by_one(llm)) == expected

    (decoded,) = ask(llm, [PREFIX[:100]], greedy(60))[0].outputs
    (scored,) = ask(llm, [PREFIX[:100] + decoded.token_ids], greedy(1, prompt_logprobs=5))
    assert scored.prompt_logprobs[100:] == decoded.logprobs
    return llm


@pytest.fixture(params=PRECISIONS)
def load(request, instruction_set):
    return partial(LLM, **PRECISIONS[request.param], num_gpu_blocks_override=256)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("gpt_oss", {"kv_cache_dtype": "fp8"}),
        pytest.param("llama", {"dtype": "float32"}, marks=pytest.mark.slow),
        pytest.param("gemma2", {"hf_overrides": {"sliding_window": 600}}, marks=pytest.mark.slow),
    ],
)
def test_threads_that_share_out_one_querys_keys_change_nothing(
    tiny_family, family, options, instruction_set, monkeypatch
):
    prompts = [tokens(900), tokens(900)[:700] + tokens(9), tokens(20, 1)]
    expected = answers(ask(LLM(tiny_family(family), **options), prompts, greedy(3)))
    monkeypatch.setenv("REPRISE_CPU_THREADS", "16")
    llm = LLM(tiny_family(family), **options)
    assert answers(one_by_one(llm, prompts, [greedy(3)] * 3)) == expected
    assert answers(ask(llm, prompts, greedy(3))) == expected


@pytest.fixture
def expected(load, tiny):
    return answers(one_by_one(load(tiny, enable_prefix_caching=False)))


@pytest.mark.parametrize("family", EACH_FAMILY[1:])  # Llama has the tests below.
@pytest.mark.parametrize(
    "precision", ["16", *(pytest.param(bits, marks=pytest.mark.slow) for bits in ("32", "8"))]
)
def test_every_arrangement_of_each_family(tiny_family, family, precision, monkeypatch):
    load = partial(LLM, tiny_family(family), **PRECISIONS[precision])
    llm = check_every_arrangement(load, monkeypatch)

    layout, prompts = llm._engine.runner.layout, [tokens(20, seed) for seed in range(6)]
    states = -(-4 * layout.state * 128 // (16 * layout.whole))
    tight = load(num_gpu_blocks_override=12 + states)
    assert answers(ask(tight, prompts, greedy(150))) == answers(ask(llm, prompts, greedy(150)))
    assert tight._engine.scheduler.preemptions


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_cold_cached_and_batched(load, tiny_family, family):
    folder = tiny_family(family)
    off = one_by_one(load(folder, enable_prefix_caching=False))
    assert not any(result.num_cached_tokens for result in off)

    llm = load(folder)
    partly, wholly = one_by_one(llm), ask(llm, PROMPTS, PARAMS)
    if family not in RECURRENT_FAMILIES:
        assert [result.num_cached_tokens for result in partly] == [0, 276, 256, 130, 7, 0]
    assert [result.num_cached_tokens for result in wholly] == [len(p) - 1 for p in PROMPTS]
    assert llm.reset_prefix_cache()
    assert answers(partly) == answers(wholly) == answers(ask(llm, PROMPTS, PARAMS)) == answers(off)


def test_any_chunk_size(load, tiny, expected):
    for size in (1, 7, 100, 2048):
        assert answers(ask(load(tiny, max_num_batched_tokens=size), PROMPTS, PARAMS)) == expected


def test_any_block_size(load, tiny, expected):
    for size in (32, 48, 64, 128):
        results = one_by_one(load(tiny, block_size=size))
        assert results[3].num_cached_tokens == 130
        assert answers(results) == expected


def test_any_thread_count(load, tiny, expected, monkeypatch):
    for threads in "137":
        monkeypatch.setenv("REPRISE_CPU_THREADS", threads)
        assert answers(ask(load(tiny), PROMPTS, PARAMS)) == expected


@pytest.mark.parametrize("caching", [True, False])
def test_after_preemption(load, tiny, caching):
    prompts = [prompt[-40:] for prompt in PROMPTS]
    llm = load(tiny, num_gpu_blocks_override=9, enable_prefix_caching=caching)
    assert answers(ask(llm, prompts, PARAMS)) == answers(one_by_one(load(tiny), prompts))
    assert llm._engine.scheduler.preemptions


def test_decoded_positions_equal_prefilled_ones(load, tiny):
    llm = load(tiny)
    (decoded,) = ask(llm, [PREFIX[:100]], greedy(60))[0].outputs
    (scored,) = ask(llm, [PREFIX[:100] + decoded.token_ids], greedy(1, prompt_logprobs=5))
    assert scored.prompt_logprobs[100:] == decoded.logprobs


def test_with_real_weights(small, instruction_set):
    story = "The keeper climbed the tower each night, and wrote in his log what he saw. " * 9
    prompts = [story + question for question in ("Who climbed?", "What did he write?", "When?")]
    params = [greedy(6), greedy(6, temperature=1, seed=1), greedy(6)]
    cold = one_by_one(LLM(small, enable_prefix_caching=False), prompts, params)
    warm = ask(LLM(small, max_num_batched_tokens=50, block_size=32), prompts, params)
    assert min(result.num_cached_tokens for result in warm[1:]) >= 128
    assert answers(warm) == answers(cold)
