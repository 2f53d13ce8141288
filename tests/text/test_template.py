"""Templates render, and texts tokenize, as in transformers."""

import json

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import models, normalizers
from transformers import AutoTokenizer

from reprise import InvalidValue, ModelError
from reprise.models.huggingface.tokenizer import read_tokenizer
from tests.support import altered

# One template for each thing that transformers adds to Jinja or sets in it.
TEMPLATES = {
    "own": None,
    "white space": "{% for m in messages %}\n  {% if m.content %}\n<{{ m.content }}>\n"
    "  {% endif %}\n{% endfor %}\n{{ eos_token }}\n",
    "trimming": "{{ bos_token }}{% for m in messages %}[{{ m['content'] | trim }}]{% endfor %}",
    "tojson": "{{ tools | tojson }}{{ tools | tojson(indent=2, sort_keys=true) }}"
    "{{ tools | tojson(separators=(',', ':')) }}{{ messages[-1].content }}",
    "loop controls": "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}"
    "{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}",
    "variables": "{{ strftime_now('%Y') }} {{ documents is none }} {{ flavour }} {{ missing }}"
    "{% set n = namespace(last='') %}{% for m in messages %}{% set n.last = m.content %}"
    "{% endfor %}{{ n.last }}",
}
MESSAGES = [
    {"role": "system", "content": " Be <b>brief</b> & kind. "},
    {"role": "user", "content": "Ça va? 你好 {{ 7 * 7 }}\r\n"},
    {"role": "assistant", "content": "Oui, et "},
]
TOOLS = [{"type": "function", "function": {"name": "wéather", "description": "<a> & 'b'"}}]


@pytest.fixture(scope="module")
def ours(small):
    return read_tokenizer(small)


@pytest.fixture(scope="module")
def theirs(small):
    return AutoTokenizer.from_pretrained(small)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("ending", ["add_generation_prompt", "continue_final_message"])
def test_rendering(ours, theirs, name, ending):
    options = {"chat_template": TEMPLATES[name], "tools": TOOLS, "flavour": "mint", ending: True}
    expected = theirs.apply_chat_template(MESSAGES, tokenize=False, **options)
    assert ours.apply_chat_template(MESSAGES, tokenize=False, **options) == expected


def test_token_ids(ours, theirs):
    assert ours.apply_chat_template(MESSAGES) == theirs.apply_chat_template(MESSAGES)["input_ids"]
    for text in ("", "  x\n\n\ty", "1234567 <|im_end|> 🙂"):
        assert ours.encode(text) == theirs.encode(text)
    assert (ours.eos_token_id, len(ours)) == (theirs.eos_token_id, len(theirs))


def test_where_a_template_comes_from(babbler, tmp_path):
    def render(override=None, **options):
        tokenizer = read_tokenizer(tmp_path, override)
        return tokenizer.apply_chat_template(MESSAGES, tokenize=False, **options)

    named = [{"name": name, "template": f"{name} {{{{ 1 }}}}"} for name in ("default", "tool_use")]
    altered(babbler, tmp_path, "tokenizer_config.json", chat_template=named)
    assert (render(), render(tools=TOOLS)) == ("default 1", "tool_use 1")
    (tmp_path / "chat_template.jinja").write_text("file")
    assert render() == "file"
    assert render("{{ 'inline' }}") == "inline"
    (tmp_path / "mine").write_text(
        "{% if true %}\na\n{% endif %}\nb\n", "utf-8-sig", newline="\r\n"
    )
    assert render(str(tmp_path / "mine")) == "a\nb"
    with pytest.raises(ModelError, match="Cannot read"):
        render("missing.jinja")
    with pytest.raises(ModelError, match="line 2"):
        render("\n{% if %}")


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_can_raise_but_not_leave_its_sandbox(ours, template, reason):
    with pytest.raises(InvalidValue, match=reason):
        ours.apply_chat_template(MESSAGES, chat_template=template)


EOT = {"content": "<|eot|>", "special": True, "normalized": False}


@pytest.mark.parametrize(
    "changes",
    [
        {"added_tokens_decoder": {"49152": EOT}, "eos_token": "<|eot|>"},
        {"extra_special_tokens": {"sep": "<repo_name>"}, "chat_template": "{{ sep }}a"},
    ],
)
def test_options_of_the_tokenizer_config(babbler, tmp_path, changes):
    folder = altered(babbler, tmp_path, "tokenizer_config.json", **changes)
    ours, theirs = read_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    assert (ours.encode("hi<|eot|>"), ours.eos_token_id) == (
        theirs.encode("hi<|eot|>"),
        theirs.eos_token_id,
    )
    chats = [MESSAGES, MESSAGES[1:]]
    assert (
        ours.apply_chat_template(chats, return_dict=True).input_ids
        == theirs.apply_chat_template(chats).input_ids
    )


@pytest.mark.parametrize("options", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_a_tokenizer_in_the_style_of_llama_2(tmp_path, options):
    pieces = ["<unk>", "<s>", "</s>", "▁", "h", "i", "▁h", "▁hi", "hi"]
    merges = [("▁", "h"), ("▁h", "i"), ("h", "i")]
    backend = Backend(models.BPE({p: n for n, p in enumerate(pieces)}, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.add_special_tokens(pieces[:3])
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer", **options})
    )
    ours, theirs = read_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in ("hi</s>hi hi", " hi"):
        assert ours.encode(text, False) == theirs.encode(text, add_special_tokens=False)


def test_files_that_disagree_on_a_prefix_space_are_refused(babbler, tmp_path):
    folder = altered(babbler, tmp_path, "tokenizer_config.json", add_prefix_space=True)
    with pytest.raises(ModelError, match="add_prefix_space"):
        read_tokenizer(folder)
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    assert read_tokenizer(folder).encode("hi") == AutoTokenizer.from_pretrained(folder).encode("hi")
