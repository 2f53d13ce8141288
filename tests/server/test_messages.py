"""Anthropic's protocol, through its own client."""

import anthropic
import pytest

from tests.server.harness import THINKS_BRIEFLY, cached
from tests.templates import TOOLS, WEATHER

QUESTION = {"role": "user", "content": "How is the weather in Oslo?"}
TOOL = {
    "name": "weather",
    "description": WEATHER["description"],
    "input_schema": WEATHER["parameters"],
}


def create(server, messages, extra=None, **options):
    """The message, once it is known that a stream adds up to the same."""
    options = {"model": "", "messages": messages, "max_tokens": 200} | options
    options["extra_body"] = {"temperature": 0} | (extra or {})
    whole = server.anthropic.messages.create(**options)
    anthropic.types.Message.model_validate(whole.to_dict() | {"model": "any"})
    with server.anthropic.messages.stream(**options) as stream:
        streamed = stream.get_final_message()
    assert gist(streamed) == gist(whole)
    assert streamed.usage.cache_read_input_tokens == prompt_tokens(whole) - 1
    return whole


def gist(message):
    blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


def prompt_tokens(message):
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def test_usage_splits_the_prompt_and_the_cache_is_shared_with_chat(server):
    def system(nonce):
        texts = f"x-anthropic-billing-header: cch={nonce};", "Be brief."
        return [{"type": "text", "text": text} for text in texts]

    cold, warm = (create(server, [QUESTION], system=system(n), max_tokens=5) for n in "12")
    count = server.anthropic.messages.count_tokens(
        model="", messages=[QUESTION], system="Be brief."
    )
    assert prompt_tokens(cold) == prompt_tokens(warm) == count.input_tokens
    assert [m.usage.cache_read_input_tokens for m in (cold, warm)] == [0, count.input_tokens - 1]
    assert (cold.stop_reason, cold.content) == ("max_tokens", warm.content)

    chat = server.chat([{"role": "system", "content": "Be brief."}, QUESTION], max_tokens=5)
    assert (cached(chat), chat.choices[0].message.content) == (
        count.input_tokens - 1,
        cold.content[0].text,
    )


def test_a_tool_loop(real):
    first = create(real, [QUESTION], tools=[TOOL], tool_choice={"type": "any"})
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input["city"]) == ("tool_use", "weather", "Oslo")

    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "Sleet"}],
    }
    history = [
        QUESTION,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second = create(real, history, tools=[TOOL], tool_choice={"type": "none"}, max_tokens=5)
    assert (
        second.usage.cache_read_input_tokens == prompt_tokens(first) + first.usage.output_tokens - 1
    )
    assert cached(real.chat([QUESTION], tools=TOOLS[:1])) == prompt_tokens(first) - 1


def test_thinking_comes_first_and_can_be_sent_back(agent):
    options = {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "weather"}}
    reply = create(agent, [QUESTION], THINKS_BRIEFLY, **options)
    assert [block.type for block in reply.content] == ["thinking", "tool_use"]

    def count(blocks):
        result = {"type": "tool_result", "tool_use_id": reply.content[1].id}
        history = [
            QUESTION,
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": [result]},
        ]
        return agent.anthropic.messages.count_tokens(model="", messages=history).input_tokens

    assert count(reply.content) > count(reply.content[1:])


def test_a_prefilled_answer_and_a_stop_sequence(real):
    begun = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1, 2, 3,"}]
    reply = create(real, begun, stop_sequences=[", 6"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        " 4, 5",
        "stop_sequence",
        ", 6",
    )


def test_an_output_format(server):
    form = {"format": {"type": "json_schema", "schema": {"const": {"a": 1}}}}
    reply = create(server, [QUESTION], output_config=form)
    assert (reply.content[0].text, reply.stop_reason) == ('{"a": 1}', "end_turn")


def test_errors_have_anthropics_shape(server):
    with pytest.raises(anthropic.BadRequestError, match="role") as refusal:
        create(server, [{"role": "narrator", "content": "Once."}])
    assert (
        anthropic.types.ErrorResponse.model_validate(refusal.value.body).error.type
        == "invalid_request_error"
    )
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        create(server, [QUESTION], model="claude")


def test_no_tokens_just_warms_the_cache(server):
    reply = create(server, [QUESTION], max_tokens=0)
    assert (reply.content, reply.stop_reason, reply.usage.output_tokens) == ([], "max_tokens", 0)


def test_blocks_that_are_only_text_count_as_text(server):
    document = {
        "type": "document",
        "source": {"type": "text", "media_type": "text/plain", "data": "Sleet"},
    }
    reference = {"type": "tool_reference", "tool_name": "Sleet"}

    def count(block, inner):
        result = {"type": "tool_result", "tool_use_id": "1", "content": [inner]}
        messages = [{"role": "user", "content": [result, block]}]
        return server.anthropic.messages.count_tokens(model="", messages=messages).input_tokens

    text = {"type": "text", "text": "Sleet"}
    assert count(document, reference) == count(text, document) == count(text, text)
