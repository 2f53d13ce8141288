"""Requests in the shapes that Codex, Claude Code and opencode send, and what they must get."""

import json

import anthropic
import openai
import pytest

from reprise.server.protocols.messages import CountBody
from reprise.server.protocols.responses.body import ResponsesBody
from tests.server import test_messages
from tests.server.harness import MARKS, THINKS_BRIEFLY, cached, serving
from tests.templates import TOOLS, WEATHER

QUESTION = {"role": "user", "content": "How is the weather in Oslo?"}
PNG = "iVBORw0KGgo="
THINKS = {"chat_template_kwargs": {"enable_thinking": True}}


def text(words, kind="text", **more):
    return {"type": kind, "text": words, **more}


def assert_each_turn_hits(server, route, field, body, turns):
    """Each request has one more turn, and reuses all of the prompt before it."""
    history, length = [], 0
    for turn in turns:
        history += turn
        request = body | {field: history}
        explained = server.http.post("/v1/cache/explain", json=request).json()
        assert explained["cached_tokens"] >= length, explained
        reply = server.http.post(route, json=request)
        assert reply.status_code == 200, reply.text
        length = explained["prompt_tokens"]


def test_codex(server):
    def said(role, words):
        return {
            "type": "message",
            "id": "msg_1",
            "role": role,
            "content": [text(words, "input_text")],
        }

    function = {"type": "function", "strict": False, **WEATHER}
    group = {"type": "namespace", "name": "sky", "description": "Outside.", "tools": [function]}
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [
        {"type": "custom", "name": "edit", "format": grammar},
        {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}},
        {"type": "web_search", "external_web_access": False},
    ]
    body = {"tools": tools, "stream": True, "store": False, "max_output_tokens": 1}
    body |= {
        "reasoning": {"summary": "auto"},
        "text": {"verbosity": "low"},
        "prompt_cache_key": "k",
    }
    shot = [{"type": "input_image", "image_url": f"data:image/png;base64,{PNG}"}]
    turns = [
        [said("developer", "Be careful."), said("developer", "Read only."), said("user", "Go.")],
        [
            {"type": "tool_search_call", "call_id": "a", "arguments": {"query": "sky"}},
            {"type": "tool_search_output", "call_id": "a", "tools": [group]},
        ],
        [
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAAA"},
            {"type": "function_call", "call_id": "b", "namespace": "sky", "name": "weather"},
            {"type": "custom_tool_call", "call_id": "c", "name": "edit", "input": "+a\n"},
            {"type": "function_call_output", "call_id": "b", "output": shot},
            {"type": "custom_tool_call_output", "call_id": "c", "output": "Done."},
        ],
        [
            {"type": "web_search_call", "id": "ws_1"},
            said("assistant", "Sleet."),
            said("user", "Ok."),
        ],
    ]
    assert_each_turn_hits(server, "/v1/responses", "input", body, turns)


def test_claude_code(server):
    def call(name, *result, **more):
        use = {"type": "tool_use", "id": "t", "name": name, "input": {}}
        thought = {"type": "thinking", "thinking": "", "signature": "From another provider."}
        answer = {"type": "tool_result", "tool_use_id": "t", "content": result, **more}
        return [
            {"role": "assistant", "content": [thought, use]},
            {"role": "user", "content": [answer]},
        ]

    search = {"name": "Search", "input_schema": {"type": "object"}}
    body = {"tools": [search, test_messages.TOOL | {"defer_loading": True}], "max_tokens": 1}
    body |= {
        "system": [text("Be careful.")],
        "thinking": {"type": "adaptive", "display": "omitted"},
    }
    body |= {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}
    source = {"type": "base64", "media_type": "image/png", "data": PNG}
    hosted = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"error_code": "none"}},
    ]
    turns = [
        [QUESTION, {"role": "system", "content": [text("The folder is empty.")]}],
        call("Search", {"type": "tool_reference", "tool_name": "weather"}),
        call(
            "weather", {"type": "image", "source": source}, {"type": "document", "source": source}
        ),
        call("weather", text("No such city."), is_error=True),
        [{"role": "assistant", "content": [*hosted, text("Sleet.")]}, QUESTION],
    ]
    assert_each_turn_hits(server, "/v1/messages", "messages", body, turns)

    before, after = (
        CountBody(**body, messages=messages).conversation()
        for messages in (turns[0], turns[0] + turns[1])
    )
    assert "weather" not in str([before.tools, before.found_tools, after.tools])
    assert "weather" in str(after.found_tools)  # It is callable only once it has been found.
    counts = [
        server.anthropic.messages.count_tokens(model="", messages=[QUESTION, *turn]).input_tokens
        for turn in (call("weather", text("No."), is_error=own) for own in (False, True))
    ]
    assert counts[0] < counts[1]


def test_opencode(server):
    def call(arguments, result):
        calls = [
            {"id": "c", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        ]
        answer = {"role": "tool", "tool_call_id": "c", "content": result}
        return [{"role": "assistant", "content": "", "tool_calls": calls}, answer]

    shot = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}
    body = {
        "tools": TOOLS,
        "max_tokens": 1,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    turns = [
        [{"role": "system", "content": "Be careful."}, QUESTION, QUESTION],
        call('["Oslo"]', "The arguments are invalid."),
        [*call("{}", "It was read."), {"role": "user", "content": [text("Here:"), shot]}],
    ]
    assert_each_turn_hits(server, "/v1/chat/completions", "messages", body, turns)


def test_an_overflow_says_what_each_client_looks_for(server, babbler):
    long = [{"role": "user", "content": "word " * 9000}]
    with pytest.raises(
        openai.BadRequestError, match="maximum context length is 8192 tokens"
    ) as ours:
        server.chat(long)
    assert ours.value.code == "context_length_exceeded"
    assert ours.value.code in ours.value.body["message"]
    assert "restart" not in ours.value.message  # The model has no longer context.
    with pytest.raises(
        anthropic.BadRequestError, match=r"prompt is too long: 90\d\d tokens > 8191"
    ):
        server.anthropic.messages.create(model="", messages=long, max_tokens=1)

    with serving(babbler, "--max-model-len", "64") as short:
        with pytest.raises(openai.BadRequestError, match=r"larger --max-model-len .* 8192"):
            short.chat(long)
        cut = short.anthropic.messages.create(model="", messages=[QUESTION], max_tokens=999)
        assert cut.stop_reason == "model_context_window_exceeded"


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_cuts_the_answer_and_never_the_reasoning(agent, stream):
    [letter] = agent.http.post("/tokenize", json={"prompt": "a"}).json()["tokens"]
    body = THINKS | {"allowed_token_ids": [letter], "thinking_token_budget": 5, "max_tokens": 30}
    for stop in ({"stop": ["aa", "\n"]}, {"stop_token_ids": [letter]}):
        reply = agent.chat([QUESTION], stream=stream, **body, **stop)
        choices = [c for chunk in reply for c in chunk.choices] if stream else reply.choices
        said = [choice.delta if stream else choice.message for choice in choices]
        assert "".join(getattr(own, "reasoning", "") for own in said) == "aaaaa"
        assert ("".join(own.content or "" for own in said), choices[-1].finish_reason) == (
            "",
            "stop",
        )


def test_no_stop_cuts_what_a_grammar_holds_open(server):
    [quote] = server.http.post("/tokenize", json={"prompt": '",'}).json()["tokens"]
    schema = {"const": {"a": "b", "c": [1, 2]}}
    body = {"stop": [",", "}"], "stop_token_ids": [quote], "max_tokens": 99}
    reply = server.chat([QUESTION], structured_outputs={"json": schema}, **body)
    assert json.loads(reply.choices[0].message.content) == schema["const"]
    call = server.chat([QUESTION], tools=TOOLS[:1], tool_choice="required", **body | {"stop": "\n"})
    assert json.loads(call.choices[0].message.tool_calls[0].function.arguments)["city"]
    open_ended = server.chat([QUESTION], structured_outputs={"regex": "a(b,)*b?,?"}, stop=",")
    assert "," not in open_ended.choices[0].message.content


@pytest.mark.parametrize("budget", [0, 7])
def test_a_budget_closes_the_reasoning_and_a_required_call_follows(agent, budget):
    options = {
        "thinking": {"type": "enabled", "budget_tokens": budget},
        "tools": [test_messages.TOOL],
    }
    choice = {"type": "tool", "name": "weather"}
    *thoughts, call = test_messages.create(agent, [QUESTION], tool_choice=choice, **options).content
    assert (len(thoughts), call.name) == (bool(budget), "weather")
    reply = agent.chat(
        [QUESTION],
        thinking_token_budget=budget,
        return_token_ids=True,
        **THINKS | {"max_tokens": 20},
    )
    assert reply.choices[0].token_ids.index(3 + MARKS.index("</think>")) in (budget, budget + 1)


def test_thinking_that_is_omitted_comes_back_through_its_signature(agent):
    def first(display):
        thinking, choice = (
            {"type": "adaptive", "display": display},
            {"type": "tool", "name": "weather"},
        )
        options = {"tools": [test_messages.TOOL], "tool_choice": choice, "thinking": thinking}
        return test_messages.create(agent, [QUESTION], THINKS_BRIEFLY, **options).content

    def follow_up(content):
        result = {"type": "tool_result", "tool_use_id": content[1].id, "content": "Sleet"}
        turns = [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
        return agent.anthropic.messages.create(model="", messages=[QUESTION, *turns], max_tokens=1)

    shown, omitted = first("summarized"), first("omitted")
    assert (bool(shown[0].thinking), omitted[0].thinking) == (True, "")
    follow_up(shown)
    assert follow_up(omitted).usage.cache_creation_input_tokens == 1


def test_a_custom_tool_in_chat(server):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": 'a"\\n'}}
    tool = {"type": "custom", "custom": {"name": "edit", "format": grammar}}
    body = {"tools": [tool], "tool_choice": tool, "max_tokens": 99}
    first = server.chat([QUESTION], **body)
    (call,) = first.choices[0].message.tool_calls
    assert (call.custom.name, call.custom.input) == ("edit", 'a"\n')
    chunks = server.chat([QUESTION], stream=True, **body)
    (same,) = (own for c in chunks if c.choices for own in c.choices[0].delta.tool_calls or ())
    assert same.custom == call.custom.to_dict()
    result = {"role": "tool", "tool_call_id": call.id, "content": "Done"}
    again = server.chat([QUESTION, first.choices[0].message, result], tools=[tool], max_tokens=1)
    assert cached(again) > first.usage.prompt_tokens


def pins(server):
    return [own for own in server.http.get("/v1/cache").json()["prefixes"] if own["pinned_until"]]


def test_openais_cache_controls_pin(server):
    rules = text("Be careful. " * 30, "input_text", prompt_cache_breakpoint={"mode": "explicit"})
    items = [{"role": "system", "content": [rules]}, {"role": "user", "content": "Go on. " * 30}]
    options = {"mode": "explicit", "ttl": "12h", "prewarm": True}
    warmed = server.client.responses.create(model="", input=items, prompt_cache_options=options)
    (pin,) = pins(server)
    assert (warmed.output, warmed.status) == ([], "completed")
    assert 11 < (pin["pinned_until"] - warmed.created_at) / 3600 < 13
    assert 80 < pin["tokens"] < 120

    assert server.reset()
    reply = server.chat("Go on. " * 30, prompt_cache_options={"ttl": "30m"})
    (pin,) = pins(server)
    assert 29 < (pin["pinned_until"] - reply.created) / 60 < 31


def test_anthropics_client_lists_the_models(server):
    models = list(server.anthropic.models.list())
    assert [anthropic.types.ModelInfo.model_validate(m.to_dict()).id for m in models] == [
        "babbler",
        "alias",
    ]


def test_a_stop_within_a_token_cuts_only_where_the_grammar_may_end(server):
    def answer(regex):
        body = {"structured_outputs": {"regex": regex}, "min_tokens": 1, "stop": "ell"}
        return server.complete("x", logit_bias={2: -100}, **body).choices[0].text

    assert answer("A( hello)?") == "A hello"
    assert answer("A( h(ello)?)?") == "A h"


def test_a_forced_tool_is_loaded_if_deferred_and_refused_if_a_providers(server):
    def create(tools, name):
        choice = {"type": "tool", "name": name}
        options = {"model": "", "messages": [QUESTION], "max_tokens": 200}
        return server.anthropic.messages.create(tools=tools, tool_choice=choice, **options)

    deferred = {"name": "weather", "input_schema": WEATHER["parameters"], "defer_loading": True}
    assert create([deferred], "weather").content[0].name == "weather"
    with pytest.raises(anthropic.BadRequestError, match="no provider's own tools"):
        create([{"type": "web_search_20250305", "name": "web_search"}], "web_search")
    with pytest.raises(openai.BadRequestError, match="no provider's own tools"):
        server.client.responses.create(model="", input="Hi", tool_choice={"type": "shell"})


def test_reasoning_of_the_current_turn_alone():
    thought = {"type": "reasoning", "summary": [text("Hm. " * 9, "summary_text")]}
    history = [QUESTION, thought, {"role": "assistant", "content": "Sleet."}, QUESTION]

    def messages(context):
        body = ResponsesBody(input=history, reasoning={"context": context})
        return str(body.conversation().messages)

    assert ("Hm." in messages("all_turns"), "Hm." in messages("current_turn")) == (True, False)
