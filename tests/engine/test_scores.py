"""A request for its prompt's scores hits on earlier ones, and gets the same bits."""

from functools import partial

import pytest

from reprise import LLM
from reprise.engine import scores
from tests.support import ask, greedy, tokens

SHARED = tokens(42)
PROMPTS = [SHARED + [10 + number] * 8 for number in range(4)]
SCORED = greedy(1, prompt_logprobs=2)
load = partial(LLM, num_gpu_blocks_override=256)


def cached(results):
    return [result.num_cached_tokens for result in results]


@pytest.fixture
def llm(tiny):
    return load(tiny)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize("at_once", [False, True])
def test_the_same_bits_as_without_a_cache(tiny_family, family, at_once):
    llm, prompts = load(tiny_family(family)), [tokens(200, 1) + own for own in PROMPTS]
    groups = [prompts] if at_once else [[prompt] for prompt in prompts]
    results = [result for group in groups for result in ask(llm, group, SCORED)]
    cold = ask(load(tiny_family(family), enable_prefix_caching=False), prompts, SCORED)
    assert [r.prompt_logprobs for r in results] == [r.prompt_logprobs for r in cold]
    # The last shared token's logits score the first that differs. A hybrid first finds the fork.
    assert cached(results)[1 if family == "llama" else 2 :] in ([241] * 3, [241] * 2)


def test_the_same_prompt_hits_to_its_last_token_and_results_share_nothing(llm):
    (first,) = ask(llm, PROMPTS[:1], SCORED)
    expected = [row and row.copy() for row in first.prompt_logprobs]
    first.prompt_logprobs[5].clear()
    (again,) = ask(llm, PROMPTS[:1], SCORED)
    assert (again.num_cached_tokens, again.prompt_logprobs) == (49, expected)


def test_scores_are_not_shared_across_salts_counts_or_resets(llm):
    ask(llm, PROMPTS[:1], SCORED)
    assert cached(ask(llm, [{"prompt_token_ids": PROMPTS[1], "cache_salt": "a"}], SCORED)) == [0]
    assert cached(ask(llm, PROMPTS[1:2], greedy(1, prompt_logprobs=3))) == [0]
    assert llm.reset_prefix_cache()
    ask(llm, PROMPTS[:1])
    assert cached(ask(llm, PROMPTS[:1], SCORED)) == [0]


def test_a_request_that_is_not_to_be_stored_leaves_no_scores(llm):
    ask(llm, PROMPTS[:1])
    ask(llm, PROMPTS[:1], greedy(1, prompt_logprobs=2, skip_writing_prefix_cache=True))
    assert cached(ask(llm, PROMPTS[:1], SCORED)) == [0]


def test_their_memory_is_bounded(llm, monkeypatch):
    monkeypatch.setattr(scores, "REALM_BYTES", 100_000)
    prompts = [tokens(50, seed) for seed in range(5)]
    for prompt in prompts:
        ask(llm, [prompt], SCORED)
    assert cached(ask(llm, [prompts[-1], prompts[0]], SCORED)) == [49, 0]
