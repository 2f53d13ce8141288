"""Even a random model has to keep to a grammar."""

import json
import re

import pytest

from reprise import LLM, InvalidValue, SamplingParams, StructuredOutputsParams
from tests.support import answers, ask

SCHEMA = {
    "type": "object",
    "properties": {"age": {"$ref": "#/$defs/age"}, "pet": {"enum": ["cat", "chien 🐕"]}},
    "required": ["age", "pet"],
    "additionalProperties": False,
    "$defs": {"age": {"type": "integer", "minimum": 1, "maximum": 99}},
}
AS_JSON = r'\{"age": [1-9]\d?, "pet": "(cat|chien 🐕)"\}'


@pytest.fixture(scope="module")
def llm(babbler):
    return LLM(babbler)


def params(wanted, **more):
    options = {"n": 4, "seed": 0, "max_tokens": 100} | more
    return SamplingParams(structured_outputs=StructuredOutputsParams(**wanted), **options)


@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"json": SCHEMA}, AS_JSON),
        ({"json": json.dumps(SCHEMA)}, AS_JSON),
        ({"regex": r"[0-9]{3}/[a-c]\n"}, r"[0-9]{3}/[a-c]\n"),
        ({"choice": ["yes", 'a "no"', "🙂"]}, 'yes|a "no"|🙂'),
        ({"grammar": 'root ::= "a" digit\ndigit ::= [0-9]'}, r"a\d"),
        ({"grammar": 'start: "b" DIGIT\nDIGIT: /[0-9]/'}, r"b\d"),
    ],
)
@pytest.mark.parametrize("more", [{}, {"ignore_eos": True, "min_tokens": 90}])
def test_each_kind_of_structured_output(llm, wanted, pattern, more):
    for output in ask(llm, "Go:", params(wanted, **more))[0].outputs:
        assert re.fullmatch(pattern, output.text)
        assert output.finish_reason == "stop"


@pytest.mark.parametrize("text", ["a <|im_end|> b", "<|im_start|>"])
def test_forced_text_that_spells_a_special_token_stays_text(llm, text):
    for wanted, answer in ({"json": {"enum": [text]}}, f'"{text}"'), ({"choice": [text]}, text):
        output = ask(llm, "Go:", params(wanted, n=1))[0].outputs[0]
        assert (output.text, output.finish_reason) == (answer, "stop")


def test_speculation_changes_nothing(llm, babbler, cheap_drafts):
    wanted = params({"regex": "(ab|cd|ef){40}"}, logprobs=1)
    speculating = LLM(babbler, speculative_config={"method": "ngram", "prompt_lookup_min": 1})
    assert answers(ask(speculating, "ab", wanted)) == answers(ask(llm, "ab", wanted))
    assert speculating._engine.draft_counts.drafts


@pytest.mark.parametrize(
    "wanted",
    [
        {},
        {"regex": "a", "choice": ["a"]},
        {"regex": "("},
        {"json": "{"},
        {"json": "[]"},
        {"json": {"type": "nonsense"}},
        {"json": {"$ref": "#/nowhere"}},
        {"json": {"type": "integer", "minimum": 2, "maximum": 1}},
        {"json": {"description": "long" * 300_000}},
        {"grammar": "root ::= ("},
        {"grammar": "start: missing"},
    ],
    ids=lambda wanted: str(wanted)[:30],
)
def test_a_broken_grammar_is_refused(llm, wanted):
    with pytest.raises(InvalidValue, match="structured_outputs"):
        ask(llm, "Go:", params(wanted))
