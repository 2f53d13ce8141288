import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.server.harness import THINKS_BRIEFLY, cached
from tests.templates import TOOLS, WEATHER

QUESTION = {"role": "user", "content": "How is the weather in Oslo?"}
TOOL = {"type": "function", "strict": False, **WEATHER}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def create(server, items, extra=None, **options):
    """The response, once it is known that a stream adds up to the same."""
    options = {"model": "", "input": items, "temperature": 0, "max_output_tokens": 200} | options
    whole = server.client.responses.create(**options, extra_body=extra)
    Response.model_validate(whole.to_dict())
    raw = server.client.responses.create(**options, extra_body=extra, stream=True)
    events = [EVENT.validate_python(event.to_dict()) for event in raw]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert gist(done) == gist(events[-1].response.output) == gist(whole.output)
    for index, item in enumerate(whole.output):
        deltas = [e.delta for e in events if e.type.endswith("delta") and e.output_index == index]
        assert "".join(deltas) == (
            item.arguments if item.type == "function_call" else item.content[0].text
        )
    return whole


def gist(items):
    return [item.model_dump(exclude={"id", "call_id"}, exclude_none=True) for item in items]


def test_text_usage_and_the_cache_shared_with_chat(server):
    chat = server.chat([{"role": "system", "content": "Be brief."}, QUESTION])
    reply = create(server, QUESTION["content"], instructions="Be brief.", max_output_tokens=8)
    assert reply.output_text == chat.choices[0].message.content
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    details = reply.usage.input_tokens_details
    assert (details.cached_tokens, details.cache_write_tokens) == (chat.usage.prompt_tokens - 1, 1)


def test_a_tool_loop(real):
    tools = [TOOL, {"type": "web_search"}]
    first = create(
        real, [QUESTION], tools=tools, tool_choice={"type": "function", "name": "weather"}
    )
    (call,) = first.output
    assert json.loads(call.arguments)["city"] == "Oslo"

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sleet"}
    second = create(real, [QUESTION, call, result], tools=tools, max_output_tokens=5)
    assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens - 1
    assert cached(real.chat([QUESTION], tools=TOOLS[:1])) == first.usage.input_tokens - 1


def test_reasoning_and_a_call_go_back_as_one_turn(agent):
    first = create(
        agent,
        [QUESTION],
        THINKS_BRIEFLY,
        tools=[TOOL],
        tool_choice="required",
        parallel_tool_calls=False,
    )
    reasoning, call = first.output
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sleet"}
    second = create(agent, [QUESTION, reasoning, call, result], max_output_tokens=1)
    turn = {
        "role": "assistant",
        "reasoning": reasoning.content[0].text,
        "tool_calls": [call.to_dict()],
    }
    chat = agent.chat([QUESTION, turn, {"role": "tool", "content": "Sleet"}])
    assert cached(chat) == second.usage.input_tokens - 1


def test_the_clients_streaming_parser(server):
    class Verdict(pydantic.BaseModel):
        sunny: bool

    with server.client.responses.stream(model="", input="Oslo?", text_format=Verdict) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Verdict)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("previous_response_id", "resp_1"),
        ("background", True),
        ("tools", [{"type": "custom", "name": "patch"}]),
        ("input", [{"type": "item_reference", "id": "msg_1"}]),
        ("input", [{"role": "user", "content": [{"type": "input_image"}]}]),
        ("input", []),
    ],
)
def test_stored_state_and_images_are_refused(server, field, value):
    with pytest.raises(openai.BadRequestError, match=field) as refusal:
        server.client.responses.create(**{"model": "", "input": "Hi", field: value})
    assert refusal.value.param == field


def test_the_format_is_echoed_for_clients_that_parse_by_it(server):
    text = {"format": {"type": "json_schema", "name": "a", "strict": True, "schema": {"const": 1}}}
    assert create(server, "Hi", text=text).text.to_dict() == text


def test_a_function_in_a_namespace(server):
    group = {"type": "namespace", "name": "outdoors", "description": "", "tools": [TOOL]}
    (call,) = create(server, "Hi", tools=[group], tool_choice="required").output
    assert (call.namespace, call.name) == ("outdoors", "weather")
