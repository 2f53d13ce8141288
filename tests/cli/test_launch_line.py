import os
import shlex
from dataclasses import fields
from pathlib import Path

import pytest

from reprise import InvalidValue
from reprise.cli import app
from reprise.cli.launch_line import translate
from reprise.compat import FIXED, IGNORED
from reprise.config import EngineConfig
from reprise.fleet.settings import read_serve_args
from reprise.server.settings import ServerSettings


def read(line):
    given = app.parse_args(["serve", *translate(shlex.split(line))])[1].arguments
    return given["model"], given.get("server"), given.get("engine")


def test_harmless_flags_get_one_notice(caplog):
    model, server, engine = read(
        "--trust-remote-code team/model --enforce-eager -tp 1 --swap_space=4 -O3 --port 9 "
        "--enable-auto-tool-choice --tool-call-parser hermes --no-enable-chunked-prefill "
        "--speculative-config.method ngram --speculative-config.num_speculative_tokens=3 "
        "--api-key=-a --api-key b c --max-model-len -1 --no-enable-lora "
        "--tokenizer team/model -cc {} --cuda-graph-sizes 1 2 --no-disable-sliding-window"
    )
    assert (model, server.port, server.api_key) == ("team/model", 9, ("-a", "b", "c"))
    assert (engine.tool_call_parser, engine.speculation.num_speculative_tokens) == ("hermes", 3)
    (notice,) = caplog.messages
    assert "--trust-remote-code, --enforce-eager, --tensor-parallel-size, --swap-space" in notice


@pytest.mark.parametrize(
    "flag",
    [
        "--tensor-parallel-size 2",
        "--kv-cache-dtype fp8",
        "--enable-lora",
        "--lora-modules a=b c=d",
        "--hf-overrides {}",
        "--prot 80",
    ],
)
def test_a_flag_that_would_change_results_is_refused_by_name(flag):
    with pytest.raises(InvalidValue, match=flag.split()[0]):
        read(f"model {flag}")


@pytest.mark.parametrize(
    ("line", "ending"),
    [
        ("model --prot 80", "The nearest flag is --port."),
        ("model --enable-prefix-cashing", "The nearest flag is --enable-prefix-caching."),
        ("model --enable-lora", "leave it out."),
        ("model --kv-offloading-backend lmcache", "leave it out."),
        ("--port 80", "SmolLM2-360M-Instruct`."),
    ],
)
def test_a_slip_gets_a_hint(line, ending):
    with pytest.raises(InvalidValue) as raised:
        read(line)
    assert str(raised.value).endswith(ending)


YAML = """# A vLLM config.
model: team/model
port: 9

served_model_name: [a, 7]
enable-prefix-caching: false
max-model-len: 4k
trust-remote-code: true
speculative-config:
  num_speculative_tokens: 2
"""


@pytest.mark.parametrize("saved", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
def test_a_config_file_yields_to_the_line(tmp_path, saved):
    (tmp_path / "c.yaml").write_text(YAML, **saved)
    model, server, engine = read(f"--config {tmp_path}/c.yaml --port 10")
    assert (model, server.port, server.served_model_name) == ("team/model", 10, ("a", "7"))
    assert (engine.enable_prefix_caching, engine.context_tokens) == (False, 4000)
    assert engine.speculation.num_speculative_tokens == 2
    assert read(f"other --config {tmp_path}/c.yaml")[0] == "other"


@pytest.mark.parametrize(
    ("text", "complaint"), [("a: [", "not valid YAML"), ("- a", "flag: value")]
)
def test_a_bad_config_file(tmp_path, text, complaint):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InvalidValue, match=complaint):
        read(f"--config {tmp_path}/c.yaml")


@pytest.mark.parametrize(
    "value",
    ["", "#secret", "null", "~", "''", "' '", "[]", "[a, '']", "\n- a\n-", "{a: b}", "[[a]]"],
)
def test_an_empty_or_unreadable_key_in_a_file_stops_the_start(tmp_path, monkeypatch, value):
    monkeypatch.setenv("VLLM_API_KEY", "other")
    (tmp_path / "c.yaml").write_text(f"api-key: {value}\n")
    with pytest.raises(InvalidValue, match="api_key"):
        read(f"model --config {tmp_path}/c.yaml")


@pytest.mark.parametrize("value", [None, "", [], [None], True, 3.1, {"a": "b"}])
def test_an_empty_or_unreadable_key_in_a_serve_config_stops_the_start(value):
    with pytest.raises(InvalidValue, match="api_key"):
        read_serve_args({"model": "model", "api-key": value})


def test_an_empty_key_in_the_environment_stops_the_start(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")
    for start in (lambda: read("model"), lambda: read_serve_args({"model": "model"})):
        with pytest.raises(InvalidValue, match="VLLM_API_KEY is empty"):
            start()
    assert read("model --api-key a")[1].api_key == ("a",)


def test_a_config_file_keeps_text_as_it_was_typed(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "api-key: [0123456, no, 1:30]\nserved-model-name: 3.10\n"
        "default-chat-template-kwargs: {date: 2026-01-02, enable_thinking: false}\n"
    )
    _, server, engine = read(f"model --config {tmp_path}/c.yaml")
    assert (server.api_key, server.served_model_name) == (("0123456", "no", "1:30"), ("3.10",))
    assert engine.template_variables == {"date": "2026-01-02", "enable_thinking": False}


def test_a_bare_hf_token_keeps_the_saved_one(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "saved")
    read("model --hf-token")
    assert os.environ["HF_TOKEN"] == "saved"


def test_the_docs_list_every_flag():
    page = (Path(__file__).parents[2] / "docs" / "server.md").read_text()
    own = [field.name for settings in (EngineConfig, ServerSettings) for field in fields(settings)]
    flags = [f"`--{name.replace('_', '-')}`" for name in (*own, *IGNORED, *FIXED)]
    assert [flag for flag in flags if flag not in page] == []
