"""Explanations and replays know where a hybrid model can resume."""

import random
from collections import Counter

import pytest

from tests.insight.logs import POLICY, chat
from tests.server.harness import cached, explain, missed, serving
from tests.support import tokens

SLIDING, RECURRENT = "gemma3_text", "qwen3_5_text"


class Traffic:
    """Token 2 ends a turn."""

    def __init__(self, seed=1):
        self.draw = random.Random(seed)
        self.known = [[token] * 70 + [2] + [token] * 30 for token in (25, 26, 27)]

    def prompt(self):
        draw = self.draw
        start = draw.choice(self.known[:3] + self.known[-8:])
        kept = start[: draw.choice([draw.randint(1, 200), 200])]
        return kept + draw.choices([2, *range(20, 50)], k=draw.choice([0, 1, 20, 60]))


def tier_hits(server):
    samples = [s for s in server.samples() if s.name == "reprise:tier_hit_tokens_total"]
    return Counter({sample.labels["tier"]: sample.value for sample in samples})


def send(server, traffic):
    """One request, as it was predicted."""
    draw, prompt = traffic.draw, traffic.prompt()
    rare = draw.choice(["skip_reading_prefix_cache", "skip_writing_prefix_cache", *["_"] * 20])
    if draw.random() < 0.05:
        predicted = explain(server, {"prompt": prompt})
        got = server.http.post("/v1/cache/warm", json={"prompt": prompt}).json()["cached_tokens"]
        traffic.known.append(prompt)
    else:
        predicted = explain(server, {"prompt": prompt, rare: True})
        reply = server.complete(prompt, max_tokens=draw.randint(1, 24), **{rare: True})
        got = cached(reply)
        traffic.known.append(prompt + reply.choices[0].token_ids)
    assert predicted["cached_tokens"] == got
    return predicted


@pytest.mark.parametrize("tiered", [False, True])
@pytest.mark.parametrize(("family", "blocks"), [(SLIDING, 24), (RECURRENT, 90)])
def test_each_hit_is_predicted_and_replayed(
    babbler_family, analyze, tmp_path, family, blocks, tiered
):
    log, traffic = tmp_path / "log", Traffic()
    flags = ["--request-log", str(log), "--num-gpu-blocks-override", str(blocks)]
    flags += ["--max-num-batched-tokens", "64", *["--cache-dir", str(tmp_path / "disk")] * tiered]
    with serving(babbler_family(family), *flags) as server:
        told = [send(server, traffic) for _ in range(80)]
        tiers, reasons = (
            sum((Counter(answer[name]) for answer in told), Counter())
            for name in ("tiers", "missed_tokens")
        )
        assert (tiers, reasons) == (+tier_hits(server), +Counter(missed(server)))
        assert bool(tiers["disk"]) == tiered
        assert reasons["not_resumable"] or (tiered and family == SLIDING)
        store = server.http.post("/dashboard/data", json={}).json()["stores"]["memory"]
        assert 0.7 < store["filled"] / store["capacity"] <= 1
    report = analyze(log, model=babbler_family(family))
    assert [row["hit_tokens"] for row in report["per_request"]] == [
        answer["cached_tokens"] for answer in told
    ]


def test_a_fork_without_a_state_is_no_eviction(babbler_family):
    with serving(babbler_family(RECURRENT)) as server:
        server.complete(tokens(200))
        fork = {"prompt": tokens(100) + tokens(50, 1)}
        answer = explain(server, fork)
        assert answer["reason"] == "not_resumable"
        assert answer["missed_tokens"] == {"not_resumable": 100, "first_seen": 50}
        server.complete(**fork)
        assert explain(server, {"prompt": tokens(100) + tokens(50, 2)})["cached_tokens"] == 100

        server.chat(**chat(f"Today is Monday. {POLICY}", "Hello"))
        answer = explain(server, chat(f"Today is Friday. {POLICY}", "Hello"))
        assert (answer["reason"], answer["offset"]) == ("diverged", len("Today is "))


def forks(count):
    """Each prompt parts from its own earlier one, in the middle."""
    return [
        {"prompt": tokens(200, n) + tokens(100, 100 * turn + n)}
        for n in range(count)
        for turn in (1, 2)
    ]


@pytest.mark.parametrize("size", [(), ("--num-gpu-blocks-override", "5000")])
def test_states_that_were_never_saved_are_not_blamed_on_the_size(babbler_family, analyze, size):
    report = analyze(forks(10), *size, model=babbler_family(RECURRENT))
    assert (report["hit_tokens"], report["findings"]) == (0, [])
    assert {row["hit_rate"] for row in report["by_cache_size"]} == {0}
    assert any(note.startswith("2,000 tokens miss in a cache of any") for note in report["notes"])
    assert any("leave out the recurrent states" in note for note in report["notes"])


@pytest.mark.parametrize("family", [SLIDING, RECURRENT])
def test_the_size_that_is_advised_has_room_for_windows_and_states(babbler_family, analyze, family):
    log = [{"prompt": tokens(100, n)} for n in range(20)] * 3
    report = analyze(log, "--num-gpu-blocks-override", "40", model=babbler_family(family))
    (finding,) = report["findings"]
    assert finding["cause"] == "evicted"
    assert (
        finding["hit_rate_if_fixed"]
        == analyze(log, model=babbler_family(family))["hit_rate"]
        == 0.66
    )


def test_a_pool_without_room_for_a_state_has_no_hits(babbler_family, analyze):
    report = analyze(
        forks(1) * 2, "--num-gpu-blocks-override", "1", model=babbler_family(RECURRENT)
    )
    assert report["hit_tokens"] == 0


def test_whole_blocks_ignore_the_states_and_say_so(babbler_family, analyze):
    report = analyze(forks(1), "--whole-blocks", model=babbler_family(RECURRENT))
    assert report["hit_tokens"] == 192
    assert any("--whole-blocks" in note for note in report["notes"])
