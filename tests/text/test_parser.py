from functools import reduce

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprise.text.formats import CALL_FORMATS, THINK_BRACKETS, THINK_TAGS, ReplyForm
from reprise.text.parser import ReplyParser

HERMES, LISTED, _, MISTRAL, LLAMA = (
    ReplyForm(THINK_TAGS, calls=calls, tools=({"name": "f"},)) for calls in CALL_FORMATS
)
BEGUN = ReplyForm(THINK_TAGS, thinking_begun=True)
HARD = '{"s": "}\\"</tool_call>\\\\", "l": [{}]}'


def parse(form, chunks):
    """(kind, text) pairs with neighbours joined. A call's text is its name and any id."""
    parser = ReplyParser(form)
    pieces = [piece for chunk in chunks for piece in parser.feed(chunk)] + parser.feed("", True)

    def join(parts, piece):
        if parts and parts[-1][0] == piece.kind != "call":
            return [*parts[:-1], (piece.kind, parts[-1][1] + piece.text)]
        return [
            *parts,
            (piece.kind, f"{piece.text} {piece.call_id}" if piece.call_id else piece.text),
        ]

    return reduce(join, pieces, [])


def call(name, arguments):
    return [("call", name), ("arguments", arguments)]


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


def content(text):
    return [("content", text)]


F = f'{{"name": "f", "arguments": {HARD}}}'
CASES = [
    (HERMES, "<think>\na\n\nb\n</think>\n\nc\n", [("reasoning", "a\n\nb"), *content("c\n")]),
    (HERMES, "<think>\n\n</think>\n\nc", content("c")),
    (HERMES, "<think>a</thi", [("reasoning", "a</thi")]),
    (BEGUN, "a</think>b", [("reasoning", "a"), *content("b")]),
    (ReplyForm(THINK_BRACKETS), "[THINK]a\n[/THINK]b", [("reasoning", "a\n"), *content("b")]),
    (HERMES, f"Hm.\n{tagged(F)}\n{tagged(F)}", [*content("Hm."), *call("f", HARD) * 2]),
    (HERMES, f"{tagged(F)}\nDone.", [*call("f", HARD), *content("Done.")]),
    (HERMES, tagged('{"arguments":{"b":1,"a":2},"name":"g"}'), call("g", '{"b": 1, "a": 2}')),
    (HERMES, tagged('{"name": "f"}'), call("f", "{}")),
    (HERMES, tagged('{"name": "f", "arguments": "{}"}'), call("f", "{}")),
    (HERMES, tagged('{"name": "f", "arguments": {}, "id": {}}'), call("f", "{}")),
    (HERMES, tagged('{"name": "f", "arguments": {}') * 2, call("f", "{}") * 2),
    (HERMES, '<tool_call>{"name": "f", "arguments": {"a', call("f", '{"a')),
    (LLAMA, f'{{"name": "f", "parameters": {HARD}}}', call("f", HARD)),
    (LLAMA, f"<|python_tag|>{F}; {F}\n", call("f", HARD) * 2),
    (LISTED, f'[TOOL_CALLS] [{F[:-1]}, "id": "x1"}}, {F}]', call("f x1", HARD) + call("f", HARD)),
    (MISTRAL, f"So[TOOL_CALLS]f[CALL_ID]x1[ARGS]{HARD}", [*content("So"), *call("f x1", HARD)]),
    (MISTRAL, "[TOOL_CALLS]f[ARGS]{}[TOOL_CALLS]g{}", call("f", "{}") + call("g", "{}")),
]
NO_CALLS = [
    (HERMES, " a <think> <tool_cal\n"),
    (HERMES, "Write\n<tool_call> to call."),
    (HERMES, tagged('{"name": 5}')),
    (HERMES, '<tool_call>{"name": "f'),
    (ReplyForm(), tagged(F)),
    (LLAMA, '{"name": "Ada", "parameters": {}}'),
    (LLAMA, ' {"name": "f"} and more'),
    (LLAMA, "<|python_tag|>print(1)"),
    (MISTRAL, "[TOOL_CALLS] what?"),
    (LISTED, "[TOOL_CALLS][]"),
]


@pytest.mark.parametrize(
    ("form", "text", "expected"), CASES + [(form, text, content(text)) for form, text in NO_CALLS]
)
def test_every_chunking_gives_the_same_reply(form, text, expected):
    assert parse(form, list(text)) == expected
    for first in range(len(text) + 1):
        for second in range(first, len(text) + 1, 3):
            assert parse(form, [text[:first], text[first:second], text[second:]]) == expected


FRAGMENTS = [*'{}[]",; \n\\a', F, F[:27], "<think>", "</think>", "<tool_call>", "</tool_call>"]
FRAGMENTS += ["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]


@given(st.sampled_from([HERMES, LISTED, MISTRAL, LLAMA]), st.lists(st.sampled_from(FRAGMENTS)))
def test_nonsense_too_parses_alike_in_any_chunking_and_is_not_lost(form, fragments):
    text = "".join(fragments)
    whole = parse(form, [text])
    assert parse(form, fragments) == parse(form, list(text)) == whole
    if all(kind == "content" for kind, _ in whole) and "<think>" not in text:
        assert whole == (content(text) if text else [])


def test_arguments_stream_before_the_call_is_complete():
    pieces = ReplyParser(HERMES).feed('<tool_call>\n{"name": "f", "arguments": {"a": "lo')
    assert [piece.text for piece in pieces] == ["f", '{"a": "lo']
