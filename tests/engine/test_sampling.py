from collections import Counter

import numpy as np
import pytest

from reprise import LLM, GenerationError, SamplingParams
from reprise.engine.sampling import draw, top_logprobs, uniform
from tests.support import answers, ask, greedy, tokens


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny)


def distribution(logits, temperature=1.0, min_p=0.0, top_k=0, top_p=1.0):
    """The filters spelled out, on sorted probabilities."""
    order = np.argsort(-logits)
    weights = np.exp((logits[order] - logits.max()).astype(float) / temperature)
    weights[weights < min_p] = 0
    weights[top_k or len(weights) :] = 0
    weights[np.cumsum(weights) - weights >= top_p * weights.sum()] = 0
    return (weights / weights.sum())[np.argsort(order)]


@pytest.mark.parametrize("size", [50, 5003])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 0.7, "top_p": 0.9},
        {"temperature": 2, "top_p": 0.6},
        {"top_k": 5},
        {"min_p": 0.1},
        {"top_k": 20, "top_p": 0.7, "min_p": 0.01},
    ],
)
def test_draws_follow_the_filtered_distribution(size, options):
    logits = 3 * np.random.default_rng(size).standard_normal(size, np.float32)
    params, draws = SamplingParams(**options), 2000
    picks = [draw(logits, params, (i + 0.5) / draws) for i in range(draws)]
    seen, expected = np.bincount(picks, minlength=size) / draws, distribution(logits, **options)
    assert not seen[expected == 0].any()
    assert np.abs(seen - expected).max() <= 1.01 / draws


def test_a_top_p_of_zero_keeps_the_best_token():
    assert draw(np.float32([1, 3, 2]), SamplingParams(top_p=0), 0.99) == 1


def test_the_random_numbers_are_uniform():
    tenths = Counter(int(10 * uniform(7, 0, position)) for position in range(10_000))
    assert sorted(tenths) == list(range(10))
    assert all(900 < count < 1100 for count in tenths.values())


def test_logprobs_list_the_chosen_token_and_the_likeliest():
    scores = top_logprobs(np.log(np.float32([0.2, 0.5, 0.05, 0.25])), token=2, count=2)
    assert {token: rank for token, (_, rank) in scores.items()} == {2: 4, 1: 1, 3: 2}
    assert np.exp([score for score, _ in scores.values()]) == pytest.approx([0.05, 0.5, 0.25])


def test_seeds_and_branches(llm):
    def sample(**options):
        (branches,) = answers(ask(llm, [tokens(9)], greedy(12, temperature=1, **options)))
        return branches

    first, second = sample(seed=1, n=2)
    assert sample(seed=1) == [first] != [second]
    assert sample(seed=2) != [first]
    assert sample() != sample()


def test_the_engine_seed_makes_unseeded_requests_repeatable(tiny):
    first, second = (ask(LLM(tiny, seed=3), [[5], [5]], greedy(temperature=1)) for _ in "12")
    assert answers(first) == answers(second)
    assert answers(first[:1]) != answers(first[1:])


def said(llm, prompt=(5,), length=12, **options):
    return ask(llm, [list(prompt)], greedy(length, **options))[0].outputs[0].token_ids


def test_biases_and_masks(llm):
    assert said(llm, logit_bias={7: 100}) == [7] * 12
    assert said(llm)[0] not in said(llm, logit_bias={said(llm)[0]: -100})
    assert set(said(llm, allowed_token_ids=[3, 4], temperature=1)) <= {3, 4}


def test_min_tokens_holds_off_the_end(llm):
    answer = said(llm, logit_bias={7: 100}, stop_token_ids=[7], min_tokens=4)
    assert (len(answer), answer.index(7)) == (5, 4)


def test_penalties_count_the_generated_tokens(llm):
    def first_repeat(**options):
        answer = said(llm, length=100, **options)
        return next((i for i, token in enumerate(answer) if token in answer[:i]), 100)

    assert first_repeat() < first_repeat(presence_penalty=2) == first_repeat(frequency_penalty=2)
    prompt = tokens(100)
    answer = said(llm, prompt, 20, repetition_penalty=1000)
    assert len(set(answer) - set(prompt)) == 20


def test_a_request_that_rules_out_everything_fails_alone(llm):
    with pytest.raises(GenerationError, match="rules out every token"):
        said(llm, allowed_token_ids=[7], stop_token_ids=[7], min_tokens=1)
    assert len(said(llm)) == 12
