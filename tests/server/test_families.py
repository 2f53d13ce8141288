"""Qwen3.5's and Gemma's tool loops, through each protocol's own client."""

import json

import pytest

from tests.server import test_messages, test_responses
from tests.server.harness import NO_THINKING, cached, serving
from tests.server.test_chat import QUESTION, WEATHER, both_ways
from tests.support import TAGS
from tests.templates import FAMILIES, TOOLS

CITIES = ("Oslo", "Zürich")


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def server(family, tagged):
    with serving(tagged, "--chat-template", FAMILIES[family]) as server:
        yield server


def test_chat_and_the_prompt_that_follows(server):
    body = {"tools": TOOLS, "max_tokens": 999, "return_token_ids": True, **NO_THINKING}
    reply = both_ways(
        server, [QUESTION], tool_choice="required", n=4, seed=1, temperature=1, **body
    )
    for choice in reply.choices:
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": "Sleet"}
            for call in choice.message.tool_calls
        ]
        again = server.chat([QUESTION, choice.message, *results], **body | {"max_tokens": 1})
        said = server.text(reply.prompt_token_ids + choice.token_ids[:-1])
        assert server.text(again.prompt_token_ids).startswith(said)
        assert cached(again) >= reply.usage.prompt_tokens


def test_a_forced_call_waits_for_the_reasoning(family, server):
    tags = ["<|channel>", "<channel|>"] if family == "gemma4" else ["</think>"]
    bias = {3 + TAGS.index(tag): 9 for tag in tags}
    body = {"chat_template_kwargs": {"enable_thinking": True}, "logit_bias": bias, "seed": 1}
    reply = both_ways(
        server, [QUESTION], tools=TOOLS, tool_choice=WEATHER, temperature=1, max_tokens=999, **body
    )
    message = reply.choices[0].message
    assert bool(getattr(message, "reasoning", None)) == (family != "gemma3")
    assert json.loads(message.tool_calls[0].function.arguments)["city"] in CITIES


def test_anthropics_route(server):
    options = {"tools": [test_messages.TOOL], "tool_choice": {"type": "tool", "name": "weather"}}
    (call,) = test_messages.create(server, [QUESTION], NO_THINKING, **options).content
    assert (call.name, call.input["city"] in CITIES) == ("weather", True)


def test_the_responses_route(server):
    choice = {"type": "function", "name": "weather"}
    options = {"tools": [test_responses.TOOL], "tool_choice": choice}
    (call,) = test_responses.create(server, [QUESTION], NO_THINKING, **options).output
    assert (call.name, json.loads(call.arguments)["city"] in CITIES) == ("weather", True)
