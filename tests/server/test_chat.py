import json

import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.harness import NO_THINKING, THINKS_BRIEFLY, cached, serving
from tests.templates import TEMPLATES, TOOLS

QUESTION = {"role": "user", "content": "How is the weather in Oslo?"}
WEATHER = {"type": "function", "function": {"name": "weather"}}


def both_ways(server, messages, **body):
    """The reply, once it is known that a stream adds up to the same."""
    whole, state = server.chat(messages, **body), ChatCompletionStreamState()
    ChatCompletion.model_validate(whole.to_dict())
    for chunk in server.chat(messages, stream=True, **body):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
    assert list(map(gist, state.current_completion_snapshot.choices)) == list(
        map(gist, whole.choices)
    )
    return whole


def gist(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    scores = choice.logprobs and [entry.to_dict() for entry in choice.logprobs.content]
    reasoning = getattr(message, "reasoning", None)
    return message.content or "", reasoning, calls, choice.finish_reason, scores


def test_branches_with_logprobs(server):
    body = {"n": 3, "temperature": 1, "seed": 5, "logprobs": True, "top_logprobs": 3}
    reply = both_ways(server, "Hi", max_completion_tokens=30, **body)
    assert reply.usage.completion_tokens == 90
    assert len({choice.message.content for choice in reply.choices}) == 3
    assert {len(entry.top_logprobs) for entry in reply.choices[0].logprobs.content} == {3}


def test_null_is_absent_and_parts_are_text(server):
    names = "stop n seed tools tool_choice response_format stream_options logit_bias top_logprobs"
    parts = [{"type": "text", "text": text} for text in ("One", "two")]
    messages = [{"role": "user", "content": parts, "name": None, "tool_calls": None}]
    reply = server.chat(messages, user="ada", **dict.fromkeys(names.split()))
    assert reply.choices == server.chat("One\ntwo").choices


def test_continuing_the_final_message(real):
    begun = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1, 2, 3,"}]
    reply = real.chat(begun, continue_final_message=True, add_generation_prompt=False)
    assert reply.choices[0].message.content.startswith(" 4, 5")


def test_a_changed_date_keeps_all_that_is_before_it(server):
    def ask(date):
        return server.chat([{"role": "system", "content": "Be kind. " * 20 + date}, QUESTION])

    ask("Monday")
    assert cached(ask("Friday")) == len(["<|im_start|>", "system", "\n"]) + 3 * 20


def test_a_schema_from_the_clients_own_parser(real):
    class City(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=20)
        is_capital: bool

    options = {"model": "", "messages": [QUESTION], "temperature": 0, "max_tokens": 50}
    reply = real.client.chat.completions.parse(response_format=City, **options)
    assert isinstance(reply.choices[0].message.parsed, City)
    assert (
        real.chat("Yes or no?", guided_choice=["oui", "non"]).choices[0].message.content
        in "oui non"
    )
    any_object = real.chat([QUESTION], response_format={"type": "json_object"})
    assert any_object.choices[0].message.content.startswith("{")


def test_a_tool_loop_on_a_model_that_was_never_taught_tools(real):
    messages, computed = [QUESTION], 0
    for choice in (WEATHER, "required", "none"):
        reply = both_ways(real, messages, tools=TOOLS, tool_choice=choice, max_tokens=50)
        assert cached(reply) >= computed
        computed, message = reply.usage.total_tokens - 1, reply.choices[0].message
        assert bool(message.tool_calls) == (choice != "none")
        messages.append(message)
        for call in message.tool_calls or ():
            assert isinstance(json.loads(call.function.arguments), dict)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "Sleet"})
    assert json.loads(messages[1].tool_calls[0].function.arguments)["city"] == "Oslo"


@pytest.mark.parametrize("template", [name for name in TEMPLATES if name != "none"])
def test_a_call_sent_back_renders_to_the_text_that_was_generated(marked, template):
    with serving(marked, "--chat-template", TEMPLATES[template]) as server:
        body = {
            "tools": TOOLS,
            "max_tokens": 999,
            "logit_bias": {3: -100},
            "return_token_ids": True,
        }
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
            said = server.text(reply.prompt_token_ids + choice.token_ids)
            assert server.text(again.prompt_token_ids).startswith(said)


def say(text):
    return {"structured_outputs": {"choice": [text]}, "max_tokens": 200}


TWO_CALLS = "Let me see." + '\n<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>' * 2


@pytest.mark.parametrize(
    ("options", "content", "calls"),
    [
        ({}, "Let me see.", 2),
        ({"parallel_tool_calls": False}, "Let me see.", 1),
        ({"tool_choice": "none"}, TWO_CALLS, 0),
    ],
)
def test_calls_that_the_model_chooses_to_make(server, options, content, calls):
    (choice,) = both_ways(server, [QUESTION], tools=TOOLS, **say(TWO_CALLS), **options).choices
    assert choice.message.content == content
    assert len({call.id for call in choice.message.tool_calls or ()}) == calls
    assert choice.finish_reason == ("tool_calls" if calls else "stop")


def test_reasoning_is_split_off_and_the_grammar_waits_for_it(agent):
    message = both_ways(agent, [QUESTION], **THINKS_BRIEFLY | say("Sleet")).choices[0].message
    assert (message.content, message.reasoning_content) == ("Sleet", message.reasoning)
    assert message.reasoning
    assert "think>" not in message.reasoning
    plain = agent.chat([QUESTION], **NO_THINKING | say("Sleet")).choices[0].message
    assert plain.to_dict() == {"role": "assistant", "content": "Sleet"}


def test_history_that_loses_its_reasoning_is_reused_up_to_there(agent):
    first = agent.chat([QUESTION], **THINKS_BRIEFLY | say("Sleet"))
    second = agent.chat([QUESTION, first.choices[0].message, QUESTION])
    assert cached(second) == first.usage.prompt_tokens - len(["<think>", "\n"])


def test_tokenize_and_detokenize(server):
    counted = server.http.post("/tokenize", json={"messages": [QUESTION], "tools": TOOLS}).json()
    assert (
        counted["tokens"]
        == server.chat([QUESTION], tools=TOOLS, return_token_ids=True).prompt_token_ids
    )
    plain = server.http.post(
        "/tokenize", json={"prompt": "Hi you", "return_token_strs": True}
    ).json()
    assert (plain["count"], plain["max_model_len"], plain["token_strs"]) == (
        2,
        8192,
        ["Hi", "Ġyou"],
    )
    assert server.text(plain["tokens"]) == "Hi you"


def test_parts_of_a_character_have_their_own_bytes_and_offsets(server):
    (choice,) = server.chat("Hi", logprobs=True, **say("🦜")).choices
    assert bytes(b for entry in choice.logprobs.content[:-1] for b in entry.bytes) == "🦜".encode()
    assert (
        server.complete("a 🦜 b", echo=True, max_tokens=0).choices[0].logprobs.text_offset[-1] == 3
    )
