"""A bad request gets a 400 that names its field, and troubles nobody else."""

import json
from types import SimpleNamespace

import pytest
from fastapi import HTTPException

from reprise.config import EngineConfig
from reprise.engine.loader import load
from reprise.server.protocols import tokenization
from tests.server.harness import cached, serving, text_before_failing
from tests.support import tokens

HELLO = [{"role": "user", "content": "Hello"}]
COMMON = [
    ("n", 10**9),
    ("n", 0),
    ("max_tokens", 0),
    ("max_tokens", "many"),
    ("temperature", -1),
    ("temperature", float("nan")),
    ("top_p", 2),
    ("top_k", -2),
    ("min_p", 1.5),
    ("min_tokens", 10**12),
    ("seed", 2**70),
    ("frequency_penalty", 3),
    ("repetition_penalty", 0),
    ("logit_bias", {"49152": 1}),
    ("logit_bias", {"-1": 1}),
    ("logit_bias", {"5": float("inf")}),
    ("stop_token_ids", [-1]),
    ("stop_token_ids", [2**40]),
    ("allowed_token_ids", []),
    ("stop", [""]),
    ("stop", ["x"] * 1000),
    ("cache_salt", "s" * 129),
    ("cache_salt", ""),
    ("cache_salt", "a/b"),
    ("prompt_logprobs", 1000),
    ("truncate_prompt_tokens", -5),
    ("use_beam_search", True),
    ("response_format", {"type": "yaml"}),
    ("response_format", {"type": "json_schema"}),
    ("response_format", {"type": "json_schema", "json_schema": {"schema": {"type": "nonsense"}}}),
    ("structured_outputs", {"regex": "("}),
    ("structured_outputs", {"structural_tag": "{}"}),
]
CASES = [
    *((route, *case) for route in ("completions", "chat/completions") for case in COMMON),
    *(
        ("completions", "prompt", prompt)
        for prompt in ("", [], [[]], [-1], [49152], [2**70], [1.5], None, [7] * 8192, "a " * 10**6)
    ),
    ("completions", "logprobs", 21),
    ("completions", "suffix", "end"),
    ("chat/completions", "top_logprobs", 21),
    ("chat/completions", "max_completion_tokens", 0),
    ("chat/completions", "tools", [{"type": "function", "function": {"name": "a b"}}]),
    ("chat/completions", "tools", [{"type": "function", "function": 5}]),
    ("chat/completions", "tool_choice", "required"),
    ("chat/completions", "tool_choice", "sometimes"),
    ("chat/completions", "chat_template", "{{ 1 }}"),
    ("chat/completions", "modalities", ["audio"]),
    ("chat/completions", "messages", [{"role": "user", "content": [{"type": "text"}]}]),
    ("chat/completions", "messages", [{"role": "assistant", "tool_calls": [5]}]),
    *(
        ("chat/completions", "messages", messages)
        for messages in ([], "Hello", [{"content": "Hello"}], [{"role": "user", "content": 5}])
    ),
]


def post(server, route, body):
    headers = {"Content-Type": "application/json"}
    content = body if isinstance(body, bytes) else json.dumps(body)
    return server.http.post(f"/v1/{route}", content=content, headers=headers)


@pytest.mark.parametrize(("route", "field", "value"), CASES, ids=lambda value: str(value)[:20])
def test_the_field_is_named(server, route, field, value):
    response = post(server, route, {"prompt": "Hello", "messages": HELLO, field: value})
    assert response.status_code == 400
    error = response.json()["error"]
    code = "context_length_exceeded" if "maximum context" in error["message"] else 400
    assert (error["param"], error["type"], error["code"]) == (field, "BadRequestError", code)
    assert field in error["message"]
    assert len(error["message"]) < 300


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000, b"[" * 66 + b"]" * 66], ids=len
)
def test_a_body_that_is_no_json_object(server, body):
    response = post(server, "completions", body)
    assert response.status_code == 400
    assert "JSON" in response.json()["error"]["message"]


@pytest.mark.parametrize(("count", "limit"), [(5000, "objects and lists"), (20_000, "brackets")])
def test_values_without_commas_are_bounded_too(server, count, limit):
    nested = b"[" * 60 + b"]" * 60
    response = post(server, "completions", b'{"x": [%s]}' % b",".join([nested] * count))
    assert (response.status_code, limit in response.text) == (413, True)


@pytest.mark.parametrize("route", ["messages", "responses", "cache/warm"])
def test_a_large_body_gets_the_error_that_a_small_one_does(server, route):
    body = {"messages": [*HELLO, 5], "input": [5], "max_tokens": 1}
    small, large = (post(server, route, body | {"x": [0] * size}) for size in (1, 5000))
    assert (large.status_code, large.json()) == (400, small.json())


def test_an_unknown_model_or_route(server):
    response = post(server, "completions", {"model": "gpt-4", "prompt": "Hello"})
    assert response.status_code == 404
    assert "Set model to babbler" in response.json()["error"]["message"]
    assert server.http.get("/nothing").json()["error"]["type"] == "NotFoundError"


def test_other_requests_go_on(server):
    (alone,) = server.complete(tokens(50), max_tokens=300).choices
    with server.complete(tokens(50), stream=True, max_tokens=300) as stream:
        for route, field, value in CASES[:20]:
            post(server, route, {"prompt": "Hello", "messages": HELLO, field: value})
        assert "".join(chunk.choices[0].text for chunk in stream if chunk.choices) == alone.text


def test_half_a_surrogate_pair_is_replaced_and_answered(server):
    body = {"temperature": 0, "max_tokens": 4, "stop": ["\ud83d"], "cache_salt": "\ud83d"}
    halved = post(server, "completions", body | {"prompt": "Hi \ud83d", "echo": True}).json()
    whole = post(server, "completions", body | {"prompt": "Hi \ufffd", "echo": True}).json()
    assert halved["choices"] == whole["choices"]

    messages = [{"role": "user", "content": "Hi \ud83d"}]
    assert post(server, "chat/completions", {"messages": messages, "max_tokens": 1}).is_success
    again = server.chat("Hi \ufffd")
    assert cached(again) == again.usage.prompt_tokens - 1


def test_constraints_that_contradict_each_other(server):
    body = {"prompt": "Hi", "allowed_token_ids": [7], "structured_outputs": {"choice": ["a"]}}
    response = post(server, "completions", body)
    assert (response.status_code, "rules out every token" in response.text) == (400, True)


@pytest.mark.parametrize("drafts", ["--no-speculation", "--speculation"])
def test_the_tokens_before_a_failure_are_sent_and_counted(babbler, drafts):
    with serving(babbler, drafts) as server:
        for _ in range(5):
            assert text_before_failing(server) == "aaaa"
        assert server.metric("generation_tokens_total") == 20


def test_a_forgotten_prefix_is_pointed_out(server):
    assert "under /v1" in server.http.post("/chat/completions", json={}).text
    assert "under /v1" not in server.http.get("/v1/models/other").text


def test_the_limit_of_tokenize_holds_for_characters_of_several_tokens(babbler, monkeypatch):
    processor, _ = load(str(babbler), EngineConfig(num_gpu_blocks_override=8))
    service = SimpleNamespace(processor=processor, adapter=lambda _: None)
    monkeypatch.setattr(tokenization, "MAX_TOKENS", 100)
    with pytest.raises(HTTPException, match="413"):
        tokenization.tokenize(tokenization.TokenizeBody(prompt="𓀀" * 30), service)


def test_a_huge_text_is_counted_truncated_or_refused(server):
    text = "".join(f"Line {number}.\n" for number in range(40_000))
    ids = server.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    assert server.text(ids) == text
    for side, kept in (("left", ids[-100:]), ("right", ids[:100])):
        reply = server.complete(text, truncate_prompt_tokens=100, truncation_side=side)
        assert reply.choices[0].prompt_token_ids == kept
    assert "at least" in post(server, "completions", {"prompt": text}).text
    unbroken = server.http.post("/tokenize", json={"prompt": "a" * 1_500_000})
    assert (unbroken.status_code, "Break it up" in unbroken.text) == (400, True)
