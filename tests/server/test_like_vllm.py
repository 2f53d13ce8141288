"""Fields, routes and words that programs written for vLLM rely on."""

import pytest
from anthropic.types.beta import message_create_params as anthropic_params
from openai.types import completion_create_params as completion_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params as response_params

from reprise.server.protocols.chat import ChatBody
from reprise.server.protocols.completions import CompletionBody
from reprise.server.protocols.messages import MessagesBody
from reprise.server.protocols.responses.body import ResponsesBody
from tests.server.harness import cached, explain, serving
from tests.support import tokens

HELLO = [{"role": "user", "content": "Hello"}]
# These concern billing, logging, speed, or what Reprise never does.
HARMLESS = """access_programs background_options betas billing_policy diagnostics
    fallback_credit_token fallbacks image inference_geo max_tool_calls metadata prediction
    prompt_cache_key resumption safety_identifier server_timeout_minutes service_tier speed
    storage_routing store stream_options user user_profile_id workspace_id"""


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (completion_params.CompletionCreateParamsBase, CompletionBody),
        (chat_params.CompletionCreateParamsBase, ChatBody),
        (response_params.ResponseCreateParamsBase, ResponsesBody),
        (anthropic_params.MessageCreateParamsBase, MessagesBody),
    ],
)
def test_each_field_of_a_client_works_is_harmless_or_is_named(theirs, ours):
    known = {*ours.model_fields, *ours.refused, *ours.noticed, *HARMLESS.split()}
    assert set(theirs.__annotations__) - known == set()


def test_truncation_from_either_side(server):
    for side, kept in (("right", [5, 6]), ("left", [7, 8]), (None, [7, 8])):
        reply = server.complete([5, 6, 7, 8], truncate_prompt_tokens=2, truncation_side=side)
        assert reply.choices[0].prompt_token_ids == kept


def test_the_logprobs_of_chosen_tokens(server):
    by_id = {"logprob_token_ids": [5000], "return_tokens_as_token_ids": True, "max_tokens": 1}
    choice = server.complete("Hi", logprobs=5, **by_id).choices[0]
    assert set(choice.logprobs.top_logprobs[0]) == {"token_id:5000", choice.logprobs.tokens[0]}
    (scored,) = server.chat(HELLO, logprobs=True, **by_id).choices[0].logprobs.content
    assert [own.token for own in scored.top_logprobs] == [scored.token, "token_id:5000"]


def test_what_was_not_asked_for_is_null(server):
    completion = server.http.post("/invocations", json={"prompt": "Hi"}).json()["choices"][0]
    chat = server.http.post("/invocations", json={"messages": HELLO, "max_tokens": 1}).json()
    for reply in (completion, chat):
        assert (reply["prompt_logprobs"], reply["prompt_token_ids"]) == (None, None)


def test_continuous_usage_needs_usage(server):
    chunks = server.complete("Hi", stream=True, stream_options={"continuous_usage_stats": True})
    assert {chunk.usage for chunk in chunks} == {None}


def test_chat_echoes_the_start_of_the_answer(server):
    begun, body = (
        [*HELLO, {"role": "assistant", "content": "Well,"}],
        {"continue_final_message": True},
    )
    rest = server.chat(begun, **body).choices[0].message.content
    reply = server.chat(begun, echo=True, return_prompt_text=True, **body)
    assert reply.choices[0].message.content == "Well," + rest
    assert reply.prompt_text.endswith("assistant\nWell,")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"prompt": ""}, "The decoder prompt cannot be empty"),
        ({"prompt": [10**7]}, "Token id 10000000 is out of vocabulary"),
        ({"min_tokens": 99}, "min_tokens must be less than or equal to max_tokens=16, got 99"),
        ({"min_tokens": -1}, "min_tokens must be greater than or equal to 0"),
        ({"prompt": [7] * 9000}, "This model's maximum context length is 8192 tokens. However,"),
        ({"seed": 2**64}, "1 validation error (less_than_equal)"),
        ({"stream_options": {"include_usage": True}}, "Stream options can only be defined when"),
        ({"kv_transfer_params": {"prompt_token_ids": [5]}}, "kv_transfer_params.prompt_token_ids"),
        ({"repetition_detection": {"max_pattern_size": 3}}, "repetition_detection"),
        ({"thinking_token_budget": 5}, "thinking_token_budget"),
    ],
)
def test_an_error_starts_with_the_words_that_programs_match(server, body, words):
    error = server.http.post("/v1/completions", json={"prompt": "Hi"} | body).json()["error"]
    assert error["message"].startswith(words)


def test_scoring_hits_as_explain_says_it_will(server):
    body = {"echo": True, "logprobs": 1, "max_tokens": 1}
    server.complete(tokens(42) + [5] * 8, **body)
    prompt = tokens(42) + [6] * 8
    explained = explain(server, body | {"prompt": prompt})
    assert explained["cached_tokens"] == cached(server.complete(prompt, **body)) == 41


def test_the_whole_vocabulary_and_echo_without_a_tokenizer(tiny):
    with serving(
        tiny, "--max-logprobs", "-1", "--show-hidden-metrics-for-version", "0.7"
    ) as server:
        choice = server.complete([5, 6], echo=True, logprobs=-1, max_tokens=1).choices[0]
        assert choice.logprobs.tokens[:2] == ["token_id:5", "token_id:6"]
        assert [len(row or ()) for row in choice.logprobs.top_logprobs] == [0, 300, 300]

        assert server.metric("iteration_tokens_total_sum") == 3
        assert server.metric("request_params_max_tokens_sum") == 1
        names = "request_inference_time_seconds", "request_num_preemptions", "request_params_n"
        assert [server.metric(f"{name}_count") for name in names] == [1, 1, 1]
        labels = {sample.name: sample.labels for sample in server.samples()}
        assert "reason" in labels["vllm:num_requests_waiting_by_reason"]
        info = labels["vllm:cache_config_info"]
        assert float(info["kv_cache_max_concurrency"]) == int(info["kv_cache_size_tokens"]) / 1024


def test_tokenizer_info_needs_its_flag(server, babbler):
    assert "--enable-tokenizer-info-endpoint" in server.http.get("/tokenizer_info").text
    with serving(babbler, "--enable-tokenizer-info-endpoint") as other:
        info = other.http.get("/tokenizer_info").json()
    assert (info["eos_token"], "<|im_start|>" in info["chat_template"]) == ("<|im_end|>", True)
