"""The faults that users of prefix caches meet most, through a real server and client."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.harness import cached, serving, wait_until
from tests.support import tokens, write_model

P = tokens(200)


def test_a_second_chat_reuses_the_system_prompt_and_says_the_same(real):
    system = {"role": "system", "content": "You answer questions about rivers, briefly. " * 30}
    first, second = ([system, {"role": "user", "content": q}] for q in ("Why?", "Name a river."))
    cold = real.chat(second, logprobs=True, top_logprobs=5)
    assert real.reset()
    assert cached(real.chat(first)) == 0
    warm = real.chat(second, logprobs=True, top_logprobs=5)
    assert warm.usage.prompt_tokens - cached(warm) == len(["Name", "a", "river", "."]) + 6
    assert warm.choices == cold.choices


def test_a_longer_variant_leaves_the_original_as_it_was(server):
    cold, longer, again = (server.complete(prompt) for prompt in (P, P + tokens(9, 1), P))
    assert [cached(reply) for reply in (cold, longer, again)] == [0, 200, 199]
    assert again.choices == cold.choices


@pytest.mark.parametrize("length", [1, 15, 16, 17])
def test_nothing_left_to_compute(server, length):
    cold, warm = (server.complete(P[:length], n=4, temperature=1, seed=1) for _ in range(2))
    assert (cached(cold), cached(warm), warm.usage.prompt_tokens) == (0, length - 1, length)
    assert warm.choices == cold.choices
    assert len({choice.text for choice in warm.choices}) == 4


def test_generated_tokens_match_by_id_and_not_by_text(real):
    newline = real.complete("\n").choices[0].prompt_token_ids
    (first,) = real.complete("One line", allowed_token_ids=newline, max_tokens=3).choices
    ids = first.prompt_token_ids + first.token_ids
    by_text, by_id = real.complete("One line" + first.text), real.complete(ids)
    assert len(by_text.choices[0].prompt_token_ids) < len(ids)
    assert (cached(by_text), cached(by_id)) == (len(first.prompt_token_ids), len(ids) - 1)


def test_counters_equal_the_summed_usage_under_preemption(babbler):
    with serving(babbler, "--num-gpu-blocks-override", "24") as server:
        replies = [server.complete(P), list(server.complete(P, stream=True))[-1]]
        replies.append(server.complete(P, n=4))
        assert [cached(reply) for reply in replies] == [0, 199, 199]
        replies.append(server.complete([tokens(60, seed) for seed in range(1, 7)], max_tokens=100))
        assert server.metric("num_preemptions_total")
        for name, total in {
            "prefix_cache_queries_total": 3 * 200 + 6 * 60,
            "prompt_tokens_total": sum(reply.usage.prompt_tokens for reply in replies),
            "prefix_cache_hits_total": sum(map(cached, replies)),
            "prompt_tokens_cached_total": sum(map(cached, replies)),
            "generation_tokens_total": sum(reply.usage.completion_tokens for reply in replies),
        }.items():
            assert server.metric(name) == total, name


def test_only_a_repeated_salt_hits(server):
    salts = ["a", "a", "b", None]
    assert [cached(server.complete(P, cache_salt=salt)) for salt in salts] == [0, 199, 0, 0]
    assert [bool(cached(server.chat("Hi", cache_salt=salt))) for salt in salts] == [0, 1, 0, 0]


def test_new_weights_under_the_same_name_give_new_answers(tmp_path):
    with serving(write_model(tmp_path, "llama")) as old:
        before = old.complete(P)
        write_model(tmp_path, "llama", seed=1)
        assert old.complete(P).choices == before.choices
    with serving(tmp_path) as new:
        after = new.complete(P)
    assert cached(after) == 0
    assert after.choices != before.choices


def test_a_reset_under_a_running_request(server):
    with server.complete(P, stream=True, max_tokens=7000) as running:
        next(running)
        assert not server.reset()
        assert server.reset(reset_running_requests=True)
        assert next(running).choices[0].finish_reason is None
    wait_until(lambda: not server.metric("num_requests_running"))
    assert cached(server.complete(P)) == 0


def test_a_disconnect_in_mid_prefill_frees_blocks_and_keeps_the_work(real):
    prompt, steps = tokens(1000), real.metric("iteration_tokens_total_count")
    with real.complete(prompt, stream=True):
        wait_until(lambda: real.metric("iteration_tokens_total_count") > steps)
    wait_until(lambda: not real.metric("num_requests_running"))
    assert real.metric("kv_cache_usage_perc") == 0
    retry = real.complete(prompt, max_tokens=1)
    assert 64 <= cached(retry) < 999
    assert real.reset()
    assert retry.choices == real.complete(prompt, max_tokens=1).choices


def test_a_burst_computes_its_prefix_once(real):
    prompts = [P[:192] + [1000 + own] * 4 for own in range(8)]
    before = real.metric("iteration_tokens_total_sum")
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda prompt: real.complete(prompt, max_tokens=1), prompts))
    assert sorted(map(cached, replies)) == [0] + [192] * 7
    assert real.metric("iteration_tokens_total_sum") - before == 192 + 8 * (4 + 1)
