"""Steps that are queued behind one under way, as on a GPU, amid all that can come between."""

import random
from dataclasses import replace

import numpy as np
import pytest

from reprise import LLM, StructuredOutputsParams
from reprise.backends.base import Drawn, Outcome
from reprise.cache.labels import Namespace
from reprise.engine.adjustments import adjusted
from reprise.engine.observer import Observer
from reprise.engine.request import RequestOptions
from reprise.text.formats.reasoning import THINK_TAGS
from reprise.text.formats.reply import ReplyFormat
from tests.engine.collect import collect
from tests.support import answers, ask, greedy, tokens

RULES = [{}, {"repetition_penalty": 1.5, "presence_penalty": 1}, {"min_tokens": 1}]


class Admissions(dict, Observer):
    def on_admit(self, state, restored):
        self[state.request.id] = state.cached_tokens


def draw_as_a_gpu_does(runner):
    """It takes the best token, and hands back only the logits that are asked for.

    Returns, for each step, whether another was still under way.
    """
    flying, ahead, last = [], [], []

    def launch(batch):
        known = [token if token >= 0 else last[~token].token for token in batch.tokens]
        ahead.append(bool(flying))
        flying.append(outcome := Outcome(runner.run(replace(batch, tokens=known)).copy(), []))
        return lambda: flying.pop(next(n for n, own in enumerate(flying) if own is outcome))

    def draw(draws):
        logits, drawn = flying[-1]
        for row, rule in zip(logits, draws, strict=True):
            row = adjusted(row, rule.adjustment) if rule.adjustment else row.copy()
            drawn.append(Drawn(int(row.argmax()), row.copy))
        logits[[not rule.needs_logits for rule in draws]] = np.nan
        last[:] = drawn

    runner.draws, runner.launch, runner.draw = True, launch, draw
    return ahead


@pytest.mark.parametrize("seed", range(12))
def test_answers_and_counts_are_those_of_one_step_at_a_time(tiny_family, seed):
    rng, tiny = random.Random(seed), tiny_family("llama" if seed % 3 else "gemma3_text")
    sizes = {"num_gpu_blocks_override": rng.choice([6, 14]), "max_num_seqs": rng.choice([2, 8])}
    llm = LLM(tiny, max_num_batched_tokens=40, **sizes)
    engine, requests, paused, aborted = llm._engine, [], [], set()
    ahead = draw_as_a_gpu_does(engine.runner)
    deltas, admissions = [], Admissions()
    engine.observers.append(admissions)
    for _ in range(300):
        chance = rng.random()
        if chance < 0.06 or not requests:
            stops = list(range(rng.choice([0, 30])))
            options = {"n": rng.choice([1, 1, 3]), "stop_token_ids": stops} | rng.choice(RULES)
            params = greedy(rng.randint(1, 40), **options)
            prompt, tenant = tokens(55, rng.randrange(2))[: rng.randint(1, 55)], rng.choice("ab")
            options = RequestOptions(tenant=tenant, namespace=Namespace(tenant))
            requests.append(llm._processor.request(prompt, params, options))
            engine.submit(requests[-1])
        elif chance < 0.075 and engine.abort(request := rng.choice(requests[-4:])):
            aborted.add(request)
        elif chance < 0.11 and (request := rng.choice(requests[-4:])) not in paused:
            engine.pause(request)
            paused.append(request)
        elif chance < 0.2 and paused:
            engine.resume(paused.pop(0))
        elif chance < 0.205:
            engine.reset_prefix_cache(force=True)
        else:
            deltas += engine.step()
    for request in paused:
        engine.resume(request)
    deltas += engine.run([])

    whole = [request for request in requests if request not in aborted]
    alone = ask(LLM(tiny), [r.chain.tokens.tolist() for r in whole], [r.params for r in whole])
    assert answers(collect(whole, deltas)) == answers(alone)
    assert engine.counts.reused == sum(admissions.values())
    assert all(o.num_cached_tokens == admissions[o.request_id] for o in collect(whole, deltas))
    assert engine.scheduler.pool.in_use == 0
    assert any(ahead)


@pytest.mark.parametrize("drafts", [False, True])
def test_a_grammar_and_its_overruled_tokens_change_nothing(babbler, drafts, cheap_drafts):
    """A space is overruled by the token that it merges into, which voids the step behind it."""
    wanted = StructuredOutputsParams(regex="(( true| false){2},( 1| yes)){6}")
    params = [greedy(60, structured_outputs=wanted, ignore_eos=False, frequency_penalty=0.5)]
    params += [greedy(30, logit_bias={216: 30}, structured_outputs=wanted), greedy(30)]
    llm, prompts = LLM(babbler, speculation=drafts), [tokens(9, n) for n in range(3)]
    ahead = draw_as_a_gpu_does(llm._engine.runner)
    assert answers(ask(llm, prompts, params)) == answers(
        ask(LLM(babbler, speculation=False), prompts, params)
    )
    assert llm._engine.draft_counts.drafts if drafts else 1 < ahead.count(False) < len(ahead) / 2


def test_chosen_tokens_are_scored_without_logprobs(tiny):
    llm, params = LLM(tiny), greedy(3, logprobs=None, logprob_token_ids=[5, 6])
    draw_as_a_gpu_does(llm._engine.runner)
    assert answers(ask(llm, [tokens(9)], params)) == answers(ask(LLM(tiny), [tokens(9)], params))


@pytest.mark.parametrize("drafts", [False, True])
def test_a_thinking_budget_changes_nothing(babbler, drafts, cheap_drafts):
    def said(llm):
        params = greedy(16, n=2, thinking_token_budget=4, presence_penalty=-2)
        thinking = ReplyFormat(THINK_TAGS, starts_in_reasoning=True)
        request = llm._processor.request(tokens(9), params, RequestOptions(), thinking)
        (result,) = collect([request], llm._engine.run([request]))
        assert "</think>" in result.outputs[1].text
        return answers([result])

    llm = LLM(babbler, speculation=drafts)
    draw_as_a_gpu_does(llm._engine.runner)
    assert said(llm) == said(LLM(babbler, speculation=False))
