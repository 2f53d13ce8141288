from array import array

import pytest

from reprise import LLM, InvalidValue
from reprise.engine.speculation import Drafter
from reprise.json_settings import SpeculativeConfig
from tests.support import answers, ask, greedy, tokens

NGRAM = {"method": "ngram", "num_speculative_tokens": 4}


def test_a_draft_is_checked_only_after_a_guess_came_true():
    drafter, text = Drafter(SpeculativeConfig()), array("I", [1, 2, 3, 4, 5, 6, 7, 8, 1, 2])
    assert drafter.propose(text, 9) == []
    text.append(3)
    assert drafter.propose(text, 9) == [4, 5, 6, 7]
    text.extend([4, 1, 2])
    assert drafter.propose(text, 9) == []


@pytest.mark.parametrize("blocks", [256, 9])
def test_the_output_is_the_unspeculated_one(tiny, instruction_set, blocks):
    # With three tokens to choose from, drafts are often right and often wrong.
    prompts = [tokens(length, length) for length in (5, 16, 31, 40)]
    params = [
        greedy(70, temperature=t, seed=1, allowed_token_ids=[3, 4, 5]) for t in (0, 0.5, 1, 2)
    ]
    plain, llm = LLM(tiny), LLM(tiny, speculative_config=NGRAM, num_gpu_blocks_override=blocks)
    results = ask(llm, prompts, params)
    counts = llm._engine.draft_counts
    assert 0 < sum(counts.accepted) < counts.tokens
    assert answers(results) == answers(ask(plain, prompts, params))

    # No rejected draft has reached the cache.
    longer = [r.prompt_token_ids + r.outputs[0].token_ids + [3, 3, 3, 3] for r in results]
    again = ask(llm, longer)
    assert answers(again) == answers(ask(plain, longer))
    assert all(r.num_cached_tokens <= len(r.prompt_token_ids) - 5 for r in again)


def test_a_quotation_takes_few_steps_and_stops_where_it_should(small, small_llm):
    line = "The seven green ships sailed past the old harbour wall at dawn, and nobody waved.\n"
    prompt, params = line * 3, greedy(60, stop=["nobody"])
    llm = LLM(small, speculative_config=NGRAM)
    (result,) = ask(llm, prompt, params)
    assert answers([result]) == answers(ask(small_llm, prompt, params))
    assert sum(llm._engine.draft_counts.accepted) > len(result.outputs[0].token_ids) / 2


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"method": "eagle"}, "eagle"),
        ({"model": "some/draft"}, "some/draft"),
        ({"num_speculative_tokens": 0}, "num_speculative_tokens"),
        ({"prompt_lookup_min": 4, "prompt_lookup_max": 3}, "prompt_lookup_min"),
        ({"tree": 1}, "tree"),
        ("ngram", "JSON"),
    ],
)
def test_a_bad_config_is_refused_by_name(tiny, config, named):
    with pytest.raises(InvalidValue, match=named):
        LLM(tiny, speculative_config=config)
