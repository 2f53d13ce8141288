"""With Ollama's own client."""

import json

import ollama
import pytest

from tests.server.harness import cached
from tests.templates import TOOLS

QUESTION = {"role": "user", "content": "How is the weather in Oslo?"}
GREEDY = {"temperature": 0, "num_predict": 8, "num_ctx": 2048}


@pytest.fixture
def client(server):
    return ollama.Client(server.url)


def test_a_chat_is_the_same_streamed_or_not_and_shares_the_cache(server, client):
    whole = client.chat("babbler:latest", [QUESTION], options=GREEDY, logprobs=True)
    *chunks, last = client.chat("alias", [QUESTION], options=GREEDY, stream=True)
    same = server.chat([QUESTION])
    text = "".join(chunk.message.content for chunk in chunks)
    assert whole.message.content == text == same.choices[0].message.content
    assert (last.done, last.done_reason, last.eval_count, len(whole.logprobs)) == (
        True,
        "length",
        8,
        8,
    )
    assert cached(same) == last.prompt_eval_count - 1


def test_generate_with_and_without_the_template(server, client):
    system = {"role": "system", "content": "Be brief."}
    said = client.generate("babbler", QUESTION["content"], system="Be brief.", options=GREEDY)
    assert said.response == server.chat([system, QUESTION]).choices[0].message.content
    raw = client.generate("babbler", "Once", raw=True, options=GREEDY, stream=True)
    assert "".join(own.response for own in raw) == server.complete("Once").choices[0].text
    assert client.generate("babbler").done_reason == "load"


def test_generate_goes_on_from_its_context(client):
    first = client.generate("babbler", "Who?", options=GREEDY)
    second = client.generate("babbler", "Why?", context=first.context, options=GREEDY)
    assert second.context[: len(first.context)] == first.context
    assert len(first.context) == first.prompt_eval_count + first.eval_count


def test_a_format(client):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    schema["additionalProperties"] = False
    assert json.loads(client.chat("babbler", [QUESTION], format=schema).message.content) == {"a": 1}


def test_a_tool_loop_with_a_picture_in_it_hits(server, client):
    call = {"name": "weather", "arguments": {"city": "Oslo"}}
    text = {"const": f"<tool_call>\n{json.dumps(call)}\n</tool_call>"}
    options = {"tools": TOOLS[:1], "options": {"temperature": 2, "seed": 0}}
    for seed in range(20):  # With a format, the model may either call or answer.
        options["options"]["seed"] = seed
        first = client.chat("babbler", [QUESTION], format=text, **options)
        if first.message.tool_calls:
            break
    streamed = client.chat("babbler", [QUESTION], format=text, stream=True, **options)
    calls = [own for chunk in streamed for own in chunk.message.tool_calls or ()]
    assert calls == first.message.tool_calls
    assert calls[0].function.name == "weather"
    cut = options | {"options": options["options"] | {"num_predict": first.eval_count - 12}}
    chunks = client.chat("babbler", [QUESTION], format=text, stream=True, **cut)
    assert not any(chunk.message.tool_calls for chunk in chunks)  # So that none is run half made.
    result = {"role": "tool", "tool_name": "weather", "content": "Sleet", "images": [b"A map."]}
    history = [QUESTION, first.message, result]
    before = server.metric("prefix_cache_hits_total")
    client.chat("babbler", history, tools=TOOLS[:1], options=GREEDY)
    assert server.metric("prefix_cache_hits_total") - before > first.prompt_eval_count


def test_thinking_comes_apart(agent):
    client = ollama.Client(agent.url)
    (name,) = (entry.model for entry in client.list().models)
    assert client.show(name).capabilities == ["completion", "tools", "thinking"]
    assert client.chat(name, [QUESTION], think=True, options=GREEDY).message.thinking
    assert not client.chat(name, [QUESTION], think=False, options=GREEDY).message.thinking


def test_a_history_too_long_loses_its_oldest_turns(client):
    history = [{"role": role, "content": "word " * 1500} for role in ["user", "assistant"] * 4]
    reply = client.chat("babbler", [*history, QUESTION], options={"num_predict": 1})
    assert 4000 < reply.prompt_eval_count < 8192


def test_a_tool_loop_too_long_keeps_its_task(server):
    calling = {"role": "assistant", "tool_calls": [{"function": {"name": "weather"}}]}
    loop = [calling, {"role": "tool", "content": "word " * 1500}] * 8
    reply = server.chat([QUESTION, *loop], truncation="auto", return_prompt_text=True)
    assert QUESTION["content"] in reply.prompt_text
    assert 0 < reply.prompt_text.count("<tool_response>") < 8


def test_curl_needs_no_content_type(server):
    body = json.dumps({"model": "babbler", "prompt": "Hi", "stream": False, "options": GREEDY})
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert server.http.post("/api/generate", content=body, headers=headers).json()["done"]
    assert server.http.get("/api/version").json() == server.http.get("/version").json()


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"model": "llama3"}, "does not exist"),
        ({"options": {"mirostat": 2}}, "options.mirostat"),
        ({"options": {"temperature": "hot"}}, "temperature"),
        ({"suffix": "end"}, "suffix"),
    ],
)
def test_errors_reach_the_client(client, fields, complaint):
    with pytest.raises(ollama.ResponseError, match=complaint):
        client.generate(**{"model": "babbler", "prompt": "Hi"} | fields)
