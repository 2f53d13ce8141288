import os
import re
import shlex
from contextlib import suppress
from dataclasses import fields
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest

from reprise import InvalidValue
from reprise.cli import main
from reprise.cli.launch_line import parse_arguments, read_launch_line
from reprise.compat import FIXED, IGNORED
from reprise.config import EngineConfig
from reprise.fleet.settings import read_serve_args
from reprise.server.settings import ServerSettings


def read(line):
    launch = read_launch_line(parse_arguments(shlex.split(line)))
    return launch.model, launch.server, launch.engine


@pytest.fixture
def read_file(tmp_path):
    def read_file(text):
        (tmp_path / "c.yaml").write_text(text)
        return read(f"m --config {tmp_path}/c.yaml")

    return read_file


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("m -port 9", "port", 9),
        ("m --port 9 --port=0x50", "port", 80),
        ("m --max_num-seqs 3.0", "max_num_seqs", 3),
        ("m --seed -1e3", "seed", -1000),
        ("m --seed None", "seed", None),
        ("m --revision none", "revision", "none"),
        ("m -q int8", "quantization", "int8"),
        ("m -q compressed-tensors", "quantization", "compressed-tensors"),
        ("m -q None", "quantization", None),
        ("m --kv-cache-dtype fp8 --calculate-kv-scales", "has_8_bit_cache", True),
        ("m --kv-cache-dtype int8_per_token_head", "has_8_bit_cache", True),
        ("m --kv-cache-dtype bfloat16", "has_8_bit_cache", False),
        ("m --device-memory-utilization .5", "gpu_memory_utilization", 0.5),
        ("m --chat-template '- a=b'", "chat_template", "- a=b"),
        ("m --cache-dir=", "cache_dir", ""),
        ("--sort-tools m", "sort_tools", True),
        ("--enable-prefix-caching=False m", "enable_prefix_caching", False),
        ("m --no-sort-tools=false", "sort_tools", True),
        ("m --share-cache-across-keys=no", "share_cache_across_keys", False),
        ("m --api-key -9fA -_b", "api_key", ("-9fA", "-_b")),
        ("m --api-key=a b", "api_key", ("a", "b")),
        ("""m --api-key '["a"]'""", "api_key", ('["a"]',)),
        ("""m --allowed-origins '["a", "b"]'""", "allowed_origins", ("a", "b")),
        ("m -sc.method ngram -sc.prompt_lookup_max=1", "drafting.prompt_lookup_min", 1),
        ("m -sc.prompt_lookup_min 7", "drafting.prompt_lookup_min", 7),
        ("m --default-chat-template-kwargs.a-b.c=x", "template_variables", {"a-b.c": "x"}),
        ("--disable-access-log-for-endpoints /health m", "port", 8000),
        ("m --disable-access-log-for-endpoints=/health", "port", 8000),
        ("other --model m -O 3 --swap-space", "port", 8000),
    ],
)
def test_spellings_that_must_keep_working(line, name, value):
    model, server, engine = read(line)
    settings = server if hasattr(server, name) else engine
    assert (model, attrgetter(name)(settings)) == ("m", value)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("m other", "other follows no flag"),
        ("--model m --enforce-eager false", "false follows no flag"),
        ("m --port", "port needs a value"),
        ("m --port x", 'port cannot be used.*"x"'),
        ("m --dtype fp8", "dtype cannot be used.*bfloat16"),
        ("m --kv-cache-dtype nvfp4", "kv_cache_dtype cannot be used.*fp8_e4m3"),
        ("m -q bitsandbytes", "quantization cannot be used.*awq"),
        ("m -sc.num_speculative_tokens 0", r"_config .* at `\$.num_speculative_tokens`"),
        ("m --kv-events-config.endpiont x", 'unknown field `endpiont`.*"endpoint"'),
        ("m --override-generation-config [1]", "_config must be a JSON object"),
    ],
)
def test_a_bad_line_is_explained(line, complaint):
    with pytest.raises(InvalidValue, match=complaint):
        read(line)


@pytest.mark.parametrize("name", ["sort_tools", "enable_prefix_caching", "share_cache_across_keys"])
def test_a_switch_means_what_its_value_says(name):
    def state(flag):
        _, server, engine = read(f"m {flag}")
        return getattr(server if hasattr(server, name) else engine, name)

    for on, off in [("true", "False"), ("yes", "no"), ("ON", "off"), ("1", "0"), ("y", "n")]:
        assert (state(f"--{name}={on}"), state(f"--{name}={off}")) == (True, False)
        assert (state(f"--no-{name}={on}"), state(f"--no-{name}={off}")) == (False, True)
    for flag in (f"--{name}=flase", f"--no-{name}=2", f"--{name}="):
        with pytest.raises(InvalidValue, match=f"{name} cannot be .* Use true or false"):
            state(flag)


def test_the_library_checks_choices_and_takes_numpy_integers():
    config = EngineConfig(speculative_config={"num_speculative_tokens": np.int64(3)})
    assert config.drafting.num_speculative_tokens == 3
    for name in ("dtype", "quantization", "sort_tools"):
        with pytest.raises(InvalidValue, match=f"{name} cannot be 'x'. Use one of"):
            EngineConfig(**{name: "x"})


def test_help_lists_the_flags(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["reprise", "serve", "m", "--enforce-eager", "-h"])
    with suppress(SystemExit):
        main()
    shown = capsys.readouterr().out
    assert all(flag in shown for flag in ("--api-key", "--block-size", "--replicas"))


def test_harmless_flags_get_one_notice(caplog):
    model, server, engine = read(
        "--trust-remote-code team/model --enforce-eager -tp 1 --swap_space=4 -O3 --port 9 "
        "--enable-auto-tool-choice --tool-call-parser hermes --no-enable-chunked-prefill "
        "--speculative-config.method ngram --speculative-config.num_speculative_tokens=3 "
        "--api-key=-a --api-key b c --max-model-len -1 --no-enable-lora "
        "--tokenizer team/model -cc {} --cuda-graph-sizes 1 2 --no-disable-sliding-window"
    )
    assert (model, server.port, server.api_key) == ("team/model", 9, ("-a", "b", "c"))
    assert (engine.tool_call_parser, engine.drafting.num_speculative_tokens) == ("hermes", 3)
    (notice,) = caplog.messages
    assert "--trust-remote-code, --enforce-eager, --tensor-parallel-size, --swap-space" in notice


@pytest.mark.parametrize(
    "flag",
    [
        "--tensor-parallel-size 2",
        "--logprobs-mode raw_logits",
        "--enable-tower-connector-lora",
        "--default-mm-loras {}",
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
        ("model --lora-extra-vocab-size 256", "leave it out."),
        ("model --kv-offloading-backend lmcache", "leave it out."),
        ("--port 80", "SmolLM2-360M-Instruct`."),
    ],
)
def test_a_typo_gets_a_hint(line, ending):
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
def test_the_line_overrides_a_config_file(tmp_path, saved):
    (tmp_path / "c.yaml").write_text(YAML, **saved)
    model, server, engine = read(f"--config {tmp_path}/c.yaml --port 10")
    assert (model, server.port, server.served_model_name) == ("team/model", 10, ("a", "7"))
    assert (engine.enable_prefix_caching, engine.context_tokens) == (False, 4000)
    assert engine.drafting.num_speculative_tokens == 2
    assert read(f"other --config {tmp_path}/c.yaml")[0] == "other"


def test_several_config_files_add_up_in_order(tmp_path):
    (tmp_path / "a.yaml").write_text("api-key: secret\nport: 1\nseed: 1")
    (tmp_path / "b.yaml").write_text("port: 2\nseed: 2")
    model, server, engine = read(
        f"--config {tmp_path}/a.yaml m --config={tmp_path}/b.yaml --seed 3"
    )
    assert (model, server.api_key, server.port, engine.seed) == ("m", ("secret",), 2, 3)
    (tmp_path / "a.yaml").write_text("api-key:")
    with pytest.raises(InvalidValue, match="api_key is empty"):
        read(f"m --config {tmp_path}/a.yaml --config {tmp_path}/b.yaml")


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


@pytest.mark.parametrize(
    "flags",
    [
        "--api-key",
        "--api-key a --api-key --port 9",
        "--api-key a ''",
        "--api-key.a b",
        "--ssl-certfile ''",
        "--ssl-keyfile key.pem",
        "--host=",
        "--share-cache-across-keys=never",
        "--share-cache-across-keys=",
    ],
)
def test_a_line_that_would_open_the_server_by_accident_stops_the_start(flags):
    with pytest.raises(InvalidValue, match=re.match(r"--([\w-]+)", flags)[1].replace("-", "_")):
        read(f"m {flags}")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("api-key:\napi-key: a", "api_key is empty"),
        ("api_key: a\nAPI-KEY: ''", "api_key is empty"),
        ("api-key: !env KEY", "not valid YAML"),
        ("ssl-certfile:", "ssl_certfile is empty"),
        ("host: ''", "host is empty"),
    ],
)
def test_a_file_that_would_open_the_server_by_accident_stops_the_start(read_file, text, complaint):
    with pytest.raises(InvalidValue, match=complaint):
        read_file(text)


def test_a_serve_config_cannot_open_the_server_by_accident():
    args = {"model": "m", "share-cache-across-keys": "false"}
    assert read_serve_args(args).server.share_cache_across_keys is False
    with pytest.raises(InvalidValue, match="api_key is empty"):
        read_serve_args(args | {"api-key": "", "api_key": "a"})
    with pytest.raises(InvalidValue, match="http_options"):
        read_serve_args(args | {"ssl-certfile": "cert.pem"})


def test_the_settings_refuse_an_empty_key_whoever_builds_them():
    with pytest.raises(InvalidValue, match="api_key is empty"):
        ServerSettings(api_key=("a", ""))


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


def test_a_bare_hf_token_keeps_the_saved_one(monkeypatch, read_file):
    monkeypatch.setenv("HF_TOKEN", "saved")
    read("model --hf-token")
    read_file("hf-token: true")
    assert os.environ["HF_TOKEN"] == "saved"


def test_the_docs_list_every_flag():
    page = (Path(__file__).parents[2] / "docs" / "server.md").read_text()
    own = [field.name for settings in (EngineConfig, ServerSettings) for field in fields(settings)]
    flags = [f"`--{name.replace('_', '-')}`" for name in (*own, *IGNORED, *FIXED)]
    assert [flag for flag in flags if flag not in page] == []


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("--enable-tower-connector-lora", "only the attention and MLPs"),
        ("--tool-parser-plugin a.py", "no plugins"),
        ("--enable-expert-parallel", "one device"),
    ],
)
def test_a_feature_that_is_lacking_is_not_taken_for_a_typo(flag, reason):
    with pytest.raises(InvalidValue, match=f"{reason}.* leave it out.$"):
        read(f"model {flag}")


def test_mistrals_published_line():
    _, _, engine = read(
        "mistralai/Magistral-Small-2509 --reasoning-parser mistral --tokenizer_mode mistral "
        "--config_format mistral --load_format mistral --tool-call-parser mistral "
        "--enable-auto-tool-choice --mm-encoder-tp-mode data"
    )
    assert (engine.prefers_tekken, engine.has_weights) == (True, True)
