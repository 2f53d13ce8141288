import pytest

from tests.server.harness import cached
from tests.support import tokens

COUNTING = "one, two, three, four,"


def joined(chunks, index=0):
    """A stream's parts of one choice."""
    parts = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    lists = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    return {
        "text": "".join(part.text for part in parts),
        "token_ids": [token for part in parts for token in part.token_ids],
        "ends": [part.finish_reason for part in parts if part.finish_reason],
        **{name: [x for part in parts for x in getattr(part.logprobs, name)] for name in lists},
    }


@pytest.mark.parametrize("echo", [False, True])
def test_a_stream_adds_up_to_the_whole_answer(server, echo):
    prompts, body = ["Ça va? 🙂", "Hello"], {"n": 2, "temperature": 1, "seed": 3, "echo": echo}
    whole = server.complete(prompts, max_tokens=40, **body)
    chunks = list(server.complete(prompts, stream=True, max_tokens=40, **body))
    for index in range(4):
        assert joined(chunks, index) == joined([whole], index)
    assert (chunks[-1].choices, chunks[-1].usage.completion_tokens) == ([], 160)
    assert whole.usage.total_tokens == chunks[-1].usage.total_tokens


@pytest.mark.parametrize(
    ("options", "text", "reasons"),
    [
        ({"max_tokens": 3}, " five, six", ("length", None)),
        ({"stop": "e, si"}, " fiv", ("stop", "e, si")),
        ({"stop": ["x,", "no"], "include_stop_str_in_output": True}, " five, six,", ("stop", "x,")),
        ({"stop": "six!", "max_tokens": 3}, " five, six", ("length", None)),
        ({"stop": ",", "min_tokens": 2}, " five, six", ("stop", ",")),
        ({"stop_token_ids": [28]}, " five", ("stop", 28)),
    ],
)
def test_how_an_answer_ends(real, options, text, reasons):
    (choice,) = real.complete(COUNTING, **options).choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (text, *reasons)
    assert joined(real.complete(COUNTING, stream=True, **options))["text"] == text


def test_scores_of_a_cached_prompt_are_those_of_a_cold_one(server):
    prompt = tokens(150)
    cold = server.complete(prompt, echo=True, max_tokens=0)
    assert cached(server.complete(prompt)) == 149
    warm = server.complete(prompt, echo=True, max_tokens=0)
    assert warm.choices == cold.choices
    first, *rest = warm.choices[0].logprobs.token_logprobs
    assert (first, len(rest), warm.usage.completion_tokens) == (None, 149, 0)
    rows = server.complete(prompt, prompt_logprobs=1).choices[0].prompt_logprobs
    assert [row[str(t)]["logprob"] for t, row in zip(prompt[1:], rows[1:], strict=True)] == rest


def test_truncation_keeps_the_end(server):
    (choice,) = server.complete(tokens(9000), truncate_prompt_tokens=5).choices
    assert choice.prompt_token_ids == tokens(9000)[-5:]


def test_an_answer_ends_with_the_context(server):
    reply = server.complete(tokens(8190), max_tokens=100)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (8192, "length")


def test_usage_on_every_chunk(server):
    options = {"continuous_usage_stats": True, "include_usage": True}
    chunks = server.complete("Hi", stream=True, stream_options=options)
    assert [chunk.usage.completion_tokens for chunk in chunks] == [*range(1, 9), 8]
