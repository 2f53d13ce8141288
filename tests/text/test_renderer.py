import json
import random

import pytest

from reprise.models.huggingface.tokenizer import read_tokenizer
from reprise.text.chat.conversation import Conversation
from reprise.text.chat.renderer import ChatRenderer
from tests.templates import FAMILIES, TOOLS
from tests.templates import TEMPLATES as JSON_TEMPLATES
from tests.text.parsing import parse

TEMPLATES = JSON_TEMPLATES | FAMILIES
SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}
ANSWER = {"role": "assistant", "content": "Hi."}


@pytest.fixture(scope="module")
def tokenizer(small):
    return read_tokenizer(small)


@pytest.fixture
def render(tokenizer):
    def render(messages, template="hermes", tools=(), prompting=True, **options):
        renderer = ChatRenderer(tokenizer, TEMPLATES.get(template, template), **options)
        return renderer.render(Conversation(messages, tools, add_generation_prompt=prompting))[0]

    return render


def calling(arguments):
    call = {"id": "call_1", "function": {"name": "weather", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


@pytest.mark.parametrize(
    ("template", "flag", "family"),
    [
        ("none", None, "hermes"),
        ("hermes", None, "hermes"),
        ("llama", None, "llama3_json"),
        ("mistral", None, "mistral"),
        ("mistral list", "mistral", "mistral"),
        ("none", "llama3_json", "llama3_json"),
        ("none", "llama4_json", "llama3_json"),
        ("none", "qwen3_xml", "qwen3_coder"),
        ("none", "gemma4", "gemma4"),
        ("qwen3.5", None, "qwen3_coder"),
        ("gemma3", None, "hermes"),
        ("gemma4", None, "gemma4"),
    ],
)
def test_the_parser_follows_the_template_unless_told(tokenizer, template, flag, family):
    renderer = ChatRenderer(tokenizer, TEMPLATES[template], flag)
    _, form = renderer.render(Conversation([USER], TOOLS, variables={"enable_thinking": True}))
    assert (form.calls.parser, bool(form.reasoning)) == (
        family,
        template in ("hermes", "qwen3.5", "gemma4"),
    )


@pytest.mark.parametrize("template", TEMPLATES)
def test_any_template_shows_tools_calls_and_results(render, template):
    result = {"role": "tool", "tool_call_id": "call_1", "content": "Sleet"}
    prompt = render([USER, calling('{"city": "Bergen"}'), result], template, TOOLS)
    spellings = {"qwen3.5": "<parameter=city>\nBergen\n", "gemma4": '{city:<|"|>Bergen<|"|>}'}
    arguments = spellings.get(template, '{"city": "Bergen"}')
    assert all(word in prompt for word in ("Today's weather", arguments, "Sleet"))


def test_results_become_user_text_where_a_template_drops_them(render):
    template = (
        "{% for m in messages if m.role != 'tool' %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    )
    results = [{"role": "tool", "content": text} for text in "AB"]
    assert render([USER, ANSWER, *results], template).endswith(
        "<user><tool_response>\nA\n</tool_response>\n\n<tool_response>\nB\n</tool_response>"
    )


@pytest.mark.parametrize(
    ("sent", "written"),
    [
        ('{"z": 1, "a": "é"}', None),
        ('{"z":1,"a":"é"}', '{"z": 1, "a": "é"}'),
        ('{"z": 1, "a": "\\u00e9"}', '{"z": 1, "a": "é"}'),
        ({"z": 1, "a": "é"}, '{"z": 1, "a": "é"}'),
        ('{"price": 1.50}', None),
        ('{"cut": "of', None),
        ("", "{}"),
    ],
)
def test_arguments_are_written_as_the_model_wrote_them(render, sent, written):
    prompt = render([USER, calling(sent)], tools=TOOLS, sort_tools=True)
    assert f'"arguments": {written or sent}}}' in prompt


def shuffled(value, rng):
    if not isinstance(value, dict):
        return value
    return {key: shuffled(value[key], rng) for key in rng.sample(list(value), len(value))}


def test_shuffled_tools_render_alike_only_when_sorted(render):
    rng = random.Random(0)
    orders = [[shuffled(tool, rng) for tool in rng.sample(TOOLS, 2)] for _ in range(20)]
    assert len({render([USER], tools=json.loads(json.dumps(TOOLS))) for _ in range(20)}) == 1
    assert len({render([USER], tools=tools) for tools in orders}) > 1
    assert len({render([USER], tools=tools, sort_tools=True) for tools in orders}) == 1


def test_the_billing_line_is_dropped_from_system_content_alone(render):
    line = "x-anthropic-billing-header: cch=3f9a;"
    parts = [{"type": "text", "text": text} for text in (line, "Be brief.")]
    for content in (f"{line}\nBe brief.", parts):
        assert render([SYSTEM | {"content": content}, USER]) == render([SYSTEM, USER])
    assert render([SYSTEM | {"content": line}, USER]) == render([USER])
    assert line in render([USER | {"content": line}])


def test_the_developer_is_the_system_where_a_template_has_none(render):
    developer = SYSTEM | {"role": "developer"}
    assert render([developer, USER]) == render([SYSTEM, USER])
    assert render([developer], "{{ messages[0].role == 'developer' }}") == "True"


HOISTS = (
    "{{ messages | selectattr('role', 'eq', 'system') | join(attribute='content') }}"
    "{{ messages | rejectattr('role', 'eq', 'system') | join(attribute='content') }}"
)


@pytest.mark.parametrize("template", ["none", "hermes", "mistral", "gemma3", "gemma4", HOISTS])
def test_a_late_system_message_leaves_the_history_as_it_was(render, template):
    history, late = [SYSTEM, USER, ANSWER], {"role": "system", "content": "It is noon."}
    for rest in ([late, USER], [USER, late]):
        start, _, end = render(history + rest, template).partition(
            render(history, template, (), False)
        )
        assert (start, "It is noon." in end) == ("", True)


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_goes_by_either_name(render, name):
    assert "<think>\nHm.\n</think>" in render([USER, ANSWER | {name: "Hm."}])


RESULT = {"role": "tool", "tool_call_id": "call_1", "content": "Sleet"}


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(
    "history",
    [
        [SYSTEM, USER, USER],
        [USER, calling("{}"), RESULT, USER],
        [USER, calling("{}"), RESULT, SYSTEM],
        [USER, calling("{}") | {"tool_calls": calling("{}")["tool_calls"] * 2}, RESULT, RESULT],
    ],
)
def test_histories_that_agents_send_render_whole(render, template, history):
    prompt = render(history, template, TOOLS)
    for text in ("Hello", "Sleet", "Be brief."):
        assert prompt.count(text) == sum(message["content"] == text for message in history)


def test_a_tool_loop_with_thinking_off_keeps_its_empty_thoughts(tokenizer):
    template = TEMPLATES["hermes"].replace(
        "turn.reasoning_content +", "turn.reasoning_content | trim +"
    )
    renderer, off = ChatRenderer(tokenizer, template), {"enable_thinking": False}
    first, second = (
        renderer.render(Conversation(messages, TOOLS, variables=off))[0]
        for messages in ([USER], [USER, calling("{}"), RESULT])
    )
    assert second.startswith(first + "<tool_call>")


def test_text_before_a_call_is_kept_where_a_template_would_drop_it(render):
    template = TEMPLATES["hermes"].replace(
        "{{- turn.content }}", "{{- turn.content if not turn.tool_calls }}"
    )
    assert "Hm.\n<tool_call>" in render([USER, calling("{}") | {"content": "Hm."}], template)


def test_reasoning_as_a_part_in_and_out(render):
    template = """{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}
        {{- '[THINK]' + m.content[0].thinking + '[/THINK]' + m.content[1].text }}
        {%- endif %}{% endfor %}"""
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Hi."}]
    for answer in (ANSWER | {"reasoning": "Hm."}, ANSWER | {"content": parts}):
        assert render([USER, answer], template) == "Hello[THINK]Hm.[/THINK]Hi."


def test_a_bare_tool_is_filled_in_where_a_template_needs_that(render):
    template = (
        "{% for t in tools %}{{ t.function.description + t.function.parameters.type }}{% endfor %}"
    )
    assert render([USER], template, [{"function": {"name": "f"}}]) == "object"


XML_CALL = (
    "<tool_call>\n<function=weather>\n<parameter=metric>\nTrue\n</parameter>\n"
    "<parameter=rain>\n1.50\n</parameter>\n</function>\n</tool_call>"
)
GEMMA_CALL = "<|tool_call>call:weather{metric:true,rain:1.50}<tool_call|>"


@pytest.mark.parametrize(
    ("template", "thinks", "first", "second"),
    [
        ("qwen3.5", False, f"So.\n\n{XML_CALL}", XML_CALL),
        ("qwen3.5", True, f"Hm.\n</think>\n\nSo.\n\n{XML_CALL}", f"Hm.\n</think>\n\n{XML_CALL}"),
        ("gemma4", False, f"So. {GEMMA_CALL}", f"And {GEMMA_CALL}"),
        (
            "gemma4",
            True,
            f"<|channel>thought\nHm.\n<channel|>So. {GEMMA_CALL}",
            f"Hm.\n<channel|>{GEMMA_CALL}",
        ),
    ],
)
def test_each_prompt_of_a_tool_loop_repeats_the_reply(tokenizer, template, thinks, first, second):
    renderer, messages = ChatRenderer(tokenizer, TEMPLATES[template]), [USER]
    types = {"metric": {"type": "boolean"}, "rain": {"type": "number"}}
    tools = [{"function": {"name": "weather", "parameters": {"properties": types}}}]
    conversation = Conversation(messages, tools, variables={"enable_thinking": thinks})
    for reply in (first, second):
        prompt, form = renderer.render(conversation)
        said = dict(parse(form, [reply]))
        assert said["arguments"] == '{"metric": true, "rain": 1.50}'
        texts = {kind: said.get(kind) for kind in ("reasoning", "content")}
        messages += [calling(said["arguments"]) | texts, RESULT]
        assert renderer.render(conversation)[0].startswith(prompt + reply)


def test_a_gemma_tool_loop_without_thinking_outlasts_the_next_question(render):
    loop = [USER, calling("{}") | {"content": "So."}, RESULT]
    assert render(loop, "gemma4").endswith("<tool_response|>")
    assert render([*loop, ANSWER, USER], "gemma4").startswith(render(loop, "gemma4") + "Hi.")


def test_a_template_without_tools_is_taught_the_format_that_is_parsed(render):
    prompt = render([USER, calling('{"a": [null]}')], "gemma3", TOOLS, tool_parser="gemma4")
    assert "write:\n<|tool_call>call:the function's name{" in prompt
    assert "<|tool_call>call:weather{a:[null]}<tool_call|>" in prompt
