"""The CUDA backend under the real engine: batches, draws, running ahead, and the tiers."""

import shutil
from functools import partial

import pytest
from safetensors.torch import load_file, save_file

from reprise import LLM
from reprise.backends.cuda import step, tiles
from reprise.cache.chain import Chain
from reprise.engine.request import RawRequest, RequestOptions
from reprise.errors import GenerationError
from tests.backends.cuda.test_models import CUDA, KINDS
from tests.engine.collect import collect
from tests.models.oracle import errors
from tests.support import altered, answers, ask, greedy, needs_gpu, tokens, write_model

load = partial(LLM, **CUDA)
PREFIX = tokens(70)
PROMPTS = [PREFIX[:cut] + tokens(3, cut) for cut in (70, 69, 35)]
PARAMS = [greedy(3), greedy(3, temperature=0.9, top_p=0.9, seed=1), greedy(2, logprobs=None)]
SHAPE = {"num_attention_heads": 3, "num_key_value_heads": 1, "intermediate_size": 60}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("cuda"), "qwen2", **SHAPE, vocab_size=300)


@pytest.fixture(scope="module")
def expected(model):
    llm = load(model, enable_prefix_caching=False, max_num_seqs=1)
    return answers(ask(llm, PROMPTS, PARAMS))


@pytest.mark.slow
def test_long_prompts_match_the_cpu(model, expected):
    on_cpu = answers(ask(LLM(model, dtype="float32"), PROMPTS, PARAMS))
    for ((ours, _, scores),), ((theirs, _, reference),) in zip(expected, on_cpu, strict=True):
        assert ours == theirs
        for token, row, other in zip(ours, scores or (), reference or (), strict=False):
            assert row[token].logprob == pytest.approx(other[token].logprob, abs=1e-4)


@pytest.mark.slow
def test_batched_and_cached(model, expected):
    llm = load(model)
    together, again = ask(llm, PROMPTS, PARAMS), ask(llm, PROMPTS, PARAMS)
    assert [result.num_cached_tokens for result in together] == [0, 69, 35]
    assert [result.num_cached_tokens for result in again] == [72, 71, 37]
    assert answers(together) == answers(again) == expected


def test_a_next_turn_is_computed_after_a_step_that_was_queued_in_vain(model):
    engine = (llm := load(model, speculation=False))._engine
    said = ask(llm, [tokens(5)], greedy(2))[0].outputs[0].token_ids
    engine.compute_next_turns(lambda state: Chain(state.request.chain.root, tokens(33, 1), 16))
    options = RequestOptions(raw_request=RawRequest("", {}))
    list(
        engine.run([llm._processor.request(tokens(5), greedy(9, stop_token_ids=said[1:]), options)])
    )
    assert engine._ahead
    while engine.next_turns.has_work:
        engine.next_turns.step()
    assert engine.next_turns.computed == 33
    assert ask(llm, [tokens(5)], greedy(2))[0].outputs[0].token_ids == said


def test_rules_are_applied_on_the_gpu_while_the_next_step_is_queued(model):
    penalties = {"repetition_penalty": 3, "frequency_penalty": 2, "logit_bias": {7: 9, 8: 8}}
    limits = {"allowed_token_ids": [7, 8, 9], "min_tokens": 2, "stop_token_ids": [7, 8]}
    params = [greedy(4, logprobs=None, **rules) for rules in (penalties, limits)]
    llm, prompts, seen = load(model), [[7, 9], [9, 7]], []
    runner = llm._engine.runner
    launch, draw = runner.launch, runner.draw
    runner.launch = lambda batch: seen.append(min(batch.tokens) < 0) or launch(batch)
    runner.draw = lambda draws: (
        seen.extend(filter(None, (d.needs_logits for d in draws))) or draw(draws)
    )
    expected = ask(LLM(model, dtype="float32"), prompts, params)
    assert answers(ask(llm, prompts, params)) == answers(expected)
    assert seen == [False, True, True, True]


def test_speculation_and_preemption_change_nothing(model, cheap_drafts):
    prompts = [[7, 8] * 7, [9, 8] * 7]
    params = [greedy(6, temperature=0.01, seed=3), greedy(6, allowed_token_ids=[8])]
    plain = answers(ask(load(model), prompts, params))
    llm = load(model, speculative_config={"method": "ngram"}, num_gpu_blocks_override=3)
    assert answers(ask(llm, prompts, params)) == plain
    assert llm._engine.draft_counts.drafts
    assert llm._engine.scheduler.preemptions


def test_a_step_is_launched_before_the_last_has_finished(model):
    llm, prompt = load(model), tokens(14)
    engine, (whole,) = (
        llm._engine,
        ask(load(model, enable_prefix_caching=False), [prompt], greedy(6)),
    )
    said = whole.outputs[0].token_ids
    engine.submit(request := llm._processor.request(prompt, greedy(6), RequestOptions()))
    deltas = engine.step()
    assert engine._ahead.spans[0].start == len(prompt)
    # What is under way for a request that stops or is set aside is thrown away.
    engine.pause(request)
    engine.resume(request)
    stopping = llm._processor.request(prompt, greedy(6, stop_token_ids=[said[2]]), RequestOptions())
    resumed, stopped = collect([request, stopping], [*deltas, *engine.run([stopping])])
    assert stopped.outputs[0].token_ids == said[: said.index(said[2]) + 1]
    assert answers([resumed]) == answers([whole])
    assert engine.scheduler.pool.in_use == 0


def test_logits_that_are_not_finite_fail_the_request(model, tmp_path):
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][5] = float("nan")
    save_file(weights, altered(model, tmp_path) / "model.safetensors")
    llm = load(tmp_path)
    with pytest.raises(GenerationError, match="not finite"):
        ask(llm, [[1, 2, 5, 3]], greedy(3, logprobs=None))
    assert answers(ask(llm, [[1, 2]], greedy(2))) == answers(ask(load(model), [[1, 2]], greedy(2)))


def test_a_restart_is_warm(model, tier):
    cold, warm = (ask(load(model, **tier), [tokens(35)], greedy(2)) for _ in range(2))
    assert warm[0].num_cached_tokens == 32
    assert answers(warm) == answers(cold)


def test_host_memory_keeps_what_the_pool_evicts(model):
    probe = load(model)._engine.runner.layout.whole
    llm = load(model, num_gpu_blocks_override=3, kv_offloading_size=3 * probe / 2**30)
    first, second = tokens(35, 1), tokens(35, 2)
    cold, _, warm = (ask(llm, [prompt], greedy(1)) for prompt in (first, second, first))
    # It holds three blocks, so the first prompt has lost its tail.
    assert llm._engine.counts.restored == {"host": 16}
    assert answers(warm) == answers(cold)
    assert llm.reset_prefix_cache()
    assert ask(llm, [first[:18]], greedy(1))[0].num_cached_tokens == 0


@pytest.mark.parametrize(
    "family", ["llama", pytest.param("qwen3_5_moe_text", marks=pytest.mark.slow)]
)
def test_a_pin_holds_in_host_memory(tmp_path, family):
    folder = write_model(tmp_path, family, **KINDS[family])
    layout = load(folder)._engine.runner.layout
    size = 2 * max(layout.whole, 2 * layout.state) + layout.whole
    llm, pinned = load(folder, kv_offloading_size=size / 2**30), tokens(18)
    request = llm._processor.request(pinned, greedy(1), RequestOptions(retention=3600))
    cold = collect([request], llm._engine.run([request]))
    for seed in 1, 2, 3:
        ask(llm, [tokens(17, seed)], greedy(1))
    assert llm._engine.tiers.host.counts.evicted
    pool = llm._engine.scheduler.pool
    pool.forget(pool.labels())
    assert answers(ask(llm, [pinned], greedy(1))) == answers(cold)
    assert llm._engine.counts.restored == {"host": 16}


def test_dummy_weights_need_only_a_config(model, tmp_path):
    shutil.copy(model / "config.json", tmp_path)
    on_gpu = ask(load(tmp_path, load_format="dummy"), [tokens(5)], greedy(2))
    on_cpu = ask(LLM(tmp_path, load_format="dummy", dtype="float32"), [tokens(5)], greedy(2))
    assert on_gpu[0].outputs[0].token_ids == on_cpu[0].outputs[0].token_ids


@needs_gpu
def test_bfloat16_with_real_weights(small, monkeypatch):
    monkeypatch.setattr(step, "SEGMENT", 512)
    monkeypatch.setattr(tiles, "SPLIT_UNIT", 256)
    on_gpu = partial(LLM, small, device="cuda", kv_cache_memory_bytes="1G")
    prompts = [tokens(3000)[:cut] + tokens(9, cut) for cut in (3000, 2999, 1024, 130, 7)]
    cold = ask(on_gpu(enable_prefix_caching=False, max_num_seqs=1), prompts, greedy(40))
    for chunk in (100, 2048):
        assert answers(ask(on_gpu(max_num_batched_tokens=chunk), prompts, greedy(40))) == answers(
            cold
        )
    ours, theirs = errors(small, tokens(600), device="cuda", kv_cache_memory_bytes="1G")
    assert ours <= theirs
