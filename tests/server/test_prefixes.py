"""Warming, pinning and dropping, and a restart, through a real server."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.processes import run_reprise
from tests.server.harness import Server, cached, serving, wait_until
from tests.support import tokens
from tests.templates import TOOLS

RULES = "Answer politely, and never guess. " * 20
SYSTEM, QUESTION = {"role": "system", "content": RULES}, {"role": "user", "content": "Why?"}
AFTER_PREFIX = len(["Why", "?", "<|im_end|>", "\n", "<|im_start|>", "ass", "istant", "\n"])
MARK = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture(scope="module")
def tight_server(babbler):
    flags = "--num-gpu-blocks-override", "40", "--eviction-policy", "lru"
    with serving(babbler, *flags, "--api-key", "none", "bob") as server:
        yield server


@pytest.fixture
def tight(tight_server):
    assert tight_server.reset()
    return tight_server


def post(server, action, **body):
    response = server.http.post(f"/v1/cache/{action}", json=body)
    assert response.is_success, response.text
    return response.json()


def listed(server):
    return server.http.get("/v1/cache").json()["prefixes"]


def survives_a_flood(server, messages=(SYSTEM, QUESTION), **body):
    for seed in range(4):
        server.complete(tokens(300, seed), max_tokens=1)
    return cached(server.chat(list(messages), **body))


def cli(server, *arguments):
    return run_reprise("cache", *arguments, "--url", server.url, "--api-key", "none").stdout


@pytest.mark.parametrize(
    "start", [{"messages": [SYSTEM]}, {"system": RULES}, {"instructions": RULES}]
)
def test_warming_stops_just_before_the_users_words(tight, start):
    warmed = post(tight, "warm", tools=TOOLS, **start)
    reply = tight.chat([SYSTEM, QUESTION], tools=TOOLS)
    assert cached(reply) == warmed["tokens"] == reply.usage.prompt_tokens - AFTER_PREFIX


def test_pin_list_and_unpin_from_the_command_line(tight, tmp_path):
    (tmp_path / "rules.txt").write_text(RULES + "\n", "utf-8-sig", newline="\r\n")
    id_, count, *_ = cli(tight, "pin", tmp_path / "rules.txt", "--ttl", "2h").split()
    assert survives_a_flood(tight) == int(count) // 16 * 16
    assert "pinned until" in next(line for line in cli(tight, "ls").splitlines() if id_ in line)
    cli(tight, "unpin", id_)
    assert survives_a_flood(tight) == 0
    cli(tight, "clear")
    assert listed(tight) == []


def test_a_pin_expires(tight):
    assert post(tight, "pin", system=RULES, ttl=0.5)["pinned_until"]
    wait_until(lambda: not any(s.value for s in tight.samples() if "pinned_blocks" in s.name))
    assert not any(prefix["pinned_until"] for prefix in listed(tight))
    assert survives_a_flood(tight) == 0


def test_a_pin_blocks_no_request_and_has_a_quota(tight):
    post(tight, "pin", prompt=tokens(300))
    refusal = tight.http.post("/v1/cache/pin", json={"prompt": tokens(60, 1)})
    assert (refusal.status_code, "--pin-quota" in refusal.text) == (400, True)
    assert tight.complete(tokens(630, 2)).choices


def test_openais_parts_are_warmed_as_chat_renders_them(tight):
    asked = {"role": "user", "content": [{"type": "input_text", "text": "Why? " * 20}]}
    warmed = post(tight, "warm", messages=[asked])
    assert cached(tight.chat([asked])) >= warmed["tokens"] - 2 > 40


def test_cache_control_pins_up_to_its_mark(tight):
    long_question = {"role": "user", "content": "Why? " * 60}
    system = [{"type": "text", "text": RULES, **MARK}]
    tight.anthropic.messages.create(model="", max_tokens=1, system=system, messages=[long_question])
    marked = tight.chat([SYSTEM, QUESTION]).usage.prompt_tokens - AFTER_PREFIX
    assert survives_a_flood(tight, [SYSTEM, long_question]) == marked // 16 * 16


@pytest.mark.parametrize(
    ("body", "pins"),
    [
        ({"prompt_cache_retention": "24h"}, True),
        ({"cache_control": {"type": "ephemeral", "ttl": "1h"}}, True),
        ({"tools": [TOOLS[1] | MARK]}, True),
        ({"prompt_cache_retention": "in_memory"}, False),
        ({"prompt_cache_retention": "24h", "skip_writing_prefix_cache": True}, False),
    ],
)
def test_other_ways_to_pin(tight, body, pins):
    tight.chat([SYSTEM, QUESTION], **body)
    assert (survives_a_flood(tight, tools=body.get("tools")) > 128) == pins


@pytest.mark.parametrize("ttl", ["soon", "31d", 0, -1])
def test_a_bad_time_is_refused(tight, ttl):
    response = tight.http.post("/v1/cache/pin", json={"system": RULES, "ttl": ttl})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "ttl")


def test_tenants_neither_see_nor_touch_each_others_prefixes(tight):
    id_, bob = post(tight, "pin", system=RULES)["id"], Server(tight.launched, "bob")
    assert bob.http.get("/v1/cache").json() == {
        "prefixes": [],
        "pinned_tokens": 0,
        "pin_quota": 320,
    }
    for action in ("unpin", "drop"):
        assert bob.http.post(f"/v1/cache/{action}", json={"id": id_}).status_code == 404
    assert bob.reset()
    assert survives_a_flood(tight)


def test_warming_at_start_is_for_every_key(babbler, tmp_path):
    bodies = [{"messages": [SYSTEM], "ttl": "1h"}, {"prompt": tokens(50)}]
    (tmp_path / "warm.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    with serving(babbler, "--warm", str(tmp_path / "warm.jsonl"), "--api-key", "a", "b") as server:
        for tenant in (Server(server.launched, key) for key in "ab"):
            assert [bool(prefix["pinned_until"]) for prefix in listed(tenant)] == [True, False]
            assert cached(tenant.complete(tokens(50))) == 49


def test_a_restart_keeps_prefixes_and_pins_for_their_own_tenants(babbler, tmp_path):
    flags = "--cache-dir", str(tmp_path), "--cache-dir-size", "1M", "--api-key", "none", "bob"
    with serving(babbler, *flags) as server:
        id_ = post(server, "pin", system=RULES)["id"]
        for seed in range(1, 12):
            server.complete(tokens(500, seed), max_tokens=1)
        cold = server.complete(tokens(200))
        server.launched.process.send_signal(signal.SIGTERM)
        server.launched.process.wait()
    with serving(babbler, *flags) as server:
        (pinned,) = (prefix for prefix in listed(server) if prefix["pinned_until"])
        assert (pinned["id"], pinned["tiers"]) == (id_, ["disk"])
        bob = Server(server.launched, "bob")
        assert (listed(bob), cached(bob.complete(tokens(200))), bob.reset()) == ([], 0, True)

        replies = [server.complete(tokens(200)) for _ in range(2)] + [
            server.chat([SYSTEM, QUESTION])
        ]
        assert list(map(cached, replies)) == [192, 199, pinned["tokens"]]
        assert replies[0].choices == cold.choices
        assert server.metric("prefix_cache_hits_total") == 199
        assert server.metric("external_prefix_cache_hits_total") == 192 + pinned["tokens"]
        assert server.metric("prompt_tokens_cached_total") == sum(map(cached, replies))


def test_dropping_a_prefix_takes_it_from_every_tier_and_spares_its_siblings(babbler, tmp_path):
    one, other = (tokens(64) + tokens(33, seed) for seed in (1, 2))
    with serving(babbler, "--cache-dir", str(tmp_path)) as server:
        id_, _ = (post(server, "pin", prompt=prompt)["id"] for prompt in (one, other))
        cli(server, "clear", id_)
        assert [(p["tokens"], p["tiers"]) for p in listed(server)] == [(96, ["memory", "disk"])]
        assert [cached(server.complete(prompt)) for prompt in (one, other)] == [64, 96]


def test_dropping_a_conversation_spares_the_pin_under_it(tight):
    post(tight, "pin", prompt=tokens(160))
    post(tight, "drop", id=post(tight, "warm", prompt=tokens(224))["id"])
    assert [(p["tokens"], p["tiers"]) for p in listed(tight)] == [(160, ["memory"])]


def test_a_reset_is_not_undone_by_a_pin_in_the_making(real):
    with ThreadPoolExecutor(1) as pool:
        pinning = pool.submit(post, real, "pin", prompt=tokens(600))
        wait_until(lambda: real.metric("num_requests_running"))
        assert real.reset(reset_running_requests=True)
        pinning.result()
    assert listed(real) == []


def test_an_anthropic_history_can_be_warmed(tight):
    call = {"type": "tool_use", "id": "1", "name": "clock", "input": {}}
    history = [QUESTION, {"role": "assistant", "content": [call]}]
    warmed = post(tight, "warm", messages=history)["tokens"]
    reply = tight.anthropic.messages.create(model="", max_tokens=1, messages=[*history, QUESTION])
    assert reply.usage.cache_read_input_tokens == warmed


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text"])
def test_pinning_what_a_hybrid_has_cached_makes_it_resumable(babbler_family, family):
    with serving(babbler_family(family), "--num-gpu-blocks-override", "200") as server:
        server.complete(tokens(330))
        assert server.http.post("/v1/cache/pin", json={"prompt": tokens(330)}).is_success
        for seed in range(1, 9):
            server.complete(tokens(1500, seed), max_tokens=1)
        assert cached(server.complete([*tokens(320), 7])) == 320
