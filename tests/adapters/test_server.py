"""Choosing adapters by name, in every protocol, and changing them while the server runs."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import ollama
import pytest

from tests.adapters.training import write_adapter
from tests.processes import run_reprise
from tests.server.harness import GREEDY, cached, explain, serving, wait_until
from tests.support import tokens

QUESTION = [{"role": "user", "content": "Name a colour, and say why you like it so much."}]


@pytest.fixture(scope="module")
def folders(babbler, tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    return {name: write_adapter(root / name, babbler, n).path for n, name in enumerate("ab")}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "requests.jsonl"


@pytest.fixture(scope="module")
def server(babbler, folders, log):
    modules = f"a={folders['a']}", json.dumps({"name": "b", "path": folders["b"]})
    flags = "--enable-lora", "--lora-modules", *modules, "--allow-runtime-lora-updating"
    with serving(babbler, *flags, "--served-model-name", "base", "--request-log", log) as server:
        yield server


def complete(server, model, prompt, **body):
    body = GREEDY | {"ignore_eos": True} | body
    return server.client.completions.create(model=model, prompt=prompt, extra_body=body)


def test_every_protocol_chooses_by_model(server):
    listed = [(card.id, card.parent) for card in server.client.models.list()]
    assert listed == [("base", None), ("a", "base"), ("b", "base")]
    texts, llamas = {}, ollama.Client(server.url)
    for name, _ in listed:
        chat = server.client.chat.completions.create(model=name, messages=QUESTION, **GREEDY)
        asked = {"model": name, "extra_body": {"temperature": 0}}
        message = server.anthropic.messages.create(messages=QUESTION, max_tokens=8, **asked)
        response = server.client.responses.create(input=QUESTION, max_output_tokens=8, **asked)
        llama = llamas.chat(
            f"{name}:latest", QUESTION, options={"temperature": 0, "num_predict": 8}
        )
        text = texts[name] = chat.choices[0].message.content
        assert (message.content[0].text, response.output_text, llama.message.content) == (text,) * 3
        assert {reply.model for reply in (chat, message, response, llama)} == {name}
        assert cached(chat) == 0
    assert len(set(texts.values())) == 3


def test_the_cache_routes_and_the_analysis_keep_adapters_apart(server, log, babbler):
    prompt = tokens(64, 5)
    assert server.http.post("/v1/cache/pin", json={"model": "a", "prompt": prompt}).is_success
    hits = [explain(server, {"model": name, "prompt": prompt})["cached_tokens"] for name in "ab"]
    assert hits == [63, 0]
    assert [cached(complete(server, name, prompt)) for name in ("b", "base", "b")] == [0, 0, 63]
    report = json.loads(run_reprise("analyze", log, "--model", babbler, "--json").stdout)
    lines = list(map(json.loads, log.read_text().splitlines()))
    assert report["hit_tokens"] == sum(line["cached_tokens"] for line in lines)


def test_the_metric_tells_which_run_and_which_wait(server):
    def labels():
        (sample,) = (own for own in server.samples() if own.name == "vllm:lora_requests_info")
        return [sample.labels[f"{n}_lora_adapters"] for n in ("running", "waiting")], sample.labels

    body = {"prompt": [5], "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with ThreadPoolExecutor() as threads:
        with server.http.stream("POST", "/v1/completions", json=body | {"model": "a", "n": 64}):
            wait_until(lambda: labels()[0][0] == "a")
            waiting = threads.submit(complete, server, "b", [5])
            wait_until(lambda: labels()[0] == ["a", "b"])
        assert waiting.result().model == "b"
    wait_until(lambda: labels()[0] == ["", ""])
    assert labels()[1]["max_lora"] == "1"


def test_one_that_is_reloaded_under_its_name_misses(server, folders, tmp_path):
    def post(action, **body):
        return server.http.post(f"/v1/{action}_lora_adapter", json={"lora_name": "new"} | body)

    prompt, path = tokens(40, 9), str(shutil.copytree(folders["a"], tmp_path / "new"))
    assert post("load", lora_path=path).text == "Success: LoRA adapter 'new' added successfully."
    before = complete(server, "new", prompt)
    assert cached(complete(server, "a", prompt)) == 39  # The weights are the same.
    shutil.copytree(folders["b"], path, dirs_exist_ok=True)
    assert "load_inplace" in post("load", lora_path=path).text
    assert post("load", lora_path=path, load_inplace=True).is_success
    after = complete(server, "new", prompt)
    assert (cached(before), cached(after)) == (0, 0)
    assert after.choices == complete(server, "b", prompt).choices != before.choices
    assert post("load", lora_name="base", lora_path=path, load_inplace=True).status_code == 400
    assert post("load", lora_name="other", lora_path=str(tmp_path)).status_code == 400
    assert [post("unload").status_code for _ in range(2)] == [200, 404]
    assert (
        server.http.post("/v1/completions", json={"model": "new", "prompt": "a"}).status_code == 404
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lora-modules a=b", "needs --enable-lora"),
        ("--enable-lora --lora-modules folder", "NAME=PATH"),
        ("--enable-lora --lora-modules a=b a=c", "Two models are named a"),
        ("--enable-lora --lora-modules a=./nowhere", "is not a folder"),
    ],
)
def test_a_wrong_launch_line_is_refused(tiny, flags, cause):
    done = run_reprise("serve", tiny, "--port", "0", *flags.split(), check=False)
    assert (done.returncode > 0, cause in done.stderr) == (True, True)
