"""Drafts change no answer, save steps, and come only from what the request may see."""

import json
from array import array

import pytest

from reprise import LLM, InvalidValue, StructuredOutputsParams
from reprise.cache.labels import Namespace
from reprise.engine.observer import Observer
from reprise.engine.request import RequestOptions
from reprise.engine.speculation.prices import RowPrices
from reprise.engine.speculation.texts import REALM_TOKENS, EarlierAnswers, longest_match
from tests.support import answers, ask, greedy, tokens


class Steps(list, Observer):
    def on_step(self, step):
        self.append(step)


def steps_of(llm):
    llm._engine.observers.append(steps := Steps())
    return steps


@pytest.mark.parametrize(
    ("family", "few"), [("llama", 9), ("gemma3_text", 14), ("qwen3_5_text", 120)]
)
@pytest.mark.parametrize("is_tight", [False, True])
def test_the_output_is_the_undrafted_one(tiny_family, family, few, is_tight, cheap_drafts):
    blocks = few if is_tight else 256
    # With three tokens to choose from, drafts are often right and often wrong.
    prompts, model = [tokens(length, length) for length in (5, 16, 31, 40)], tiny_family(family)
    three = {"seed": 1, "allowed_token_ids": [3, 4, 5]}
    params = [greedy(70, temperature=t, **three) for t in (0, 0.5, 1, 2)]
    plain, llm = LLM(model, speculation=False), LLM(model, num_gpu_blocks_override=blocks)
    results = ask(llm, prompts, params)
    counts = llm._engine.draft_counts
    assert 0 < sum(counts.accepted) < counts.tokens
    assert answers(results) == answers(ask(plain, prompts, params))
    assert is_tight or llm._engine.counts.prompt_computed == sum(map(len, prompts))
    assert not plain._engine.draft_counts.drafts

    # No rejected draft has reached the cache.
    longer = [r.prompt_token_ids + r.outputs[0].token_ids + [3, 3, 3, 3] for r in results]
    again = ask(llm, longer)
    assert answers(again) == answers(ask(plain, longer))
    assert all(r.num_cached_tokens <= len(r.prompt_token_ids) - 5 for r in again)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_an_answer_that_stops_within_a_draft_is_cached_whole(tiny_family, family, cheap_drafts):
    llm, prompt = LLM(tiny_family(family)), tokens(20)
    said = ask(llm, [prompt], greedy(40))[0].outputs[0].token_ids
    last = max(said[:25], key=said.index)
    params = greedy(40, stop_token_ids=[last])
    (result,) = ask(llm, [prompt], params)
    assert answers([result]) == answers(ask(LLM(tiny_family(family)), [prompt], params))
    history = prompt + result.outputs[0].token_ids
    assert ask(llm, [[*history, 7]])[0].num_cached_tokens >= len(history) - 1


def test_a_quotation_takes_few_steps_and_stops_where_it_should(small, cheap_drafts):
    line = "The seven green ships sailed past the old harbour wall at dawn, and nobody waved.\n"
    prompt, params = line * 3, greedy(60, stop=["nobody"])
    steps = steps_of(llm := LLM(small))
    assert answers(ask(llm, prompt, params)) == answers(
        ask(LLM(small, speculation=False), prompt, params)
    )
    assert len(steps) <= 3


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_repeated_request_takes_few_steps(tiny, temperature, cheap_drafts):
    llm, params = LLM(tiny), greedy(96, temperature=temperature, seed=1)
    first, steps = ask(llm, [tokens(30)], params), steps_of(llm)
    assert answers(ask(llm, [tokens(30)], params)) == answers(first)
    assert len(steps) <= 10
    assert llm._engine.counts.prefilled.total() == 30


def test_only_the_same_tenant_and_salt_draft_from_an_answer(tiny, cheap_drafts):
    def drafted(llm, prompt, tenant, salt=None):
        options = RequestOptions(tenant=tenant, namespace=Namespace(tenant, salt))
        steps, request = steps_of(llm), llm._processor.request(prompt, greedy(40), options)
        list(llm._engine.run([request]))
        return [step.drafted for step in steps]

    llm, prompt = LLM(tiny), tokens(30)
    alone = drafted(llm, prompt, "a")
    assert drafted(llm, prompt, "b") == drafted(llm, prompt, "a", "salt") == alone
    assert len(drafted(llm, prompt, "a")) < len(alone) / 4
    # With another first token, the prefix index knows nothing, but the earlier answer still fits.
    other = [7, *prompt[1:]]
    assert drafted(llm, other, "a") != drafted(llm, other, "c")
    llm._engine.reset_prefix_cache("a")
    assert drafted(llm, prompt, "a") == alone


def test_what_a_grammar_forces_takes_no_step_of_its_own(babbler, cheap_drafts):
    names = "the_first_field_of_this_answer", "and_another_with_a_long_name"
    fields = {name: {"type": "boolean"} for name in names}
    schema = {"properties": fields, "required": names, "additionalProperties": False}
    wanted = StructuredOutputsParams(json=schema | {"type": "object"}, disable_any_whitespace=True)
    params = greedy(60, structured_outputs=wanted, ignore_eos=False)
    steps = steps_of(llm := LLM(babbler))
    (result,) = ask(llm, "ab", params)
    assert answers([result]) == answers(ask(LLM(babbler, speculation=False), "ab", params))
    assert tuple(json.loads(result.outputs[0].text)) == names
    assert len(steps) < len(result.outputs[0].token_ids) / 2


def test_nothing_is_drafted_where_a_row_costs_as_much_as_it_could_gain(tiny, monkeypatch):
    monkeypatch.setattr(RowPrices, "of", lambda self, sequences: 1 / sequences)
    llm = LLM(tiny)
    ask(llm, [[7] * 9] * 3, greedy(20, allowed_token_ids=[7]))
    assert not llm._engine.draft_counts.drafts


def test_a_rows_price_follows_the_timings_and_is_tried_again():
    prices = RowPrices()
    untimed = prices.of(1)
    for _ in range(20):
        prices.note(1, 0, 1.0)
        prices.note(1, 10, 6.0)
    assert prices.of(1) == pytest.approx(0.5, rel=0.1)
    for _ in range(500):
        prices.note(1, 0, 1.0)
    assert prices.of(1) == pytest.approx(untimed, rel=0.01)


def test_the_latest_of_the_longest_matches_is_followed():
    text = array("I", [1, 2, 3, 4, 1, 2, 3, 5, 9, 2, 3, 6, 1, 2, 3])
    assert longest_match(text, text) == (3, text, 7)
    assert longest_match(array("I", [8, 1]), text) == (1, text, 13)
    assert longest_match(array("I", [8]), text) is None


def test_one_realms_answers_push_out_only_its_own():
    kept = EarlierAnswers()
    kept.add("a", b"root", array("I", [1, 2]))
    roots = [bytes([number]) for number in range(100)]
    for root in roots:
        kept.add("b", root, array("I", range(1000)))
    assert sum(len(kept.of("b", root) or ()) for root in roots) <= REALM_TOKENS
    assert kept.of("b", roots[-1])
    assert kept.of("a", b"root")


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
