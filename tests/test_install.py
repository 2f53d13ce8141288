"""With the oldest version of every dependency that pyproject.toml allows, answers are the same."""

import json
import os
import re
import subprocess
import tomllib
import venv
from functools import partial
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from reprise.bench.launch import launch
from tests.pictures.drawing import address, drawn
from tests.pooling.texts import EMBEDDER
from tests.server.harness import serving
from tests.support import altered
from tests.templates import TEMPLATES, TOOLS

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    """Starts a server in such an environment, from this checkout."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = project["dependencies"] + project["optional-dependencies"]["valkey"]
    pins = [re.sub(r">=([\d.]+).*", r"==\1", requirement) for requirement in needed]
    venv.create(folder := tmp_path_factory.mktemp("oldest"), symlinks=True, with_pip=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", "--no-compile", *pins], check=True)
    (next(folder.glob("lib/*/site-packages")) / "reprise.pth").write_text(str(ROOT / "src"))
    return partial(launch, python=os.fspath(folder / "bin/python"))


def exercise(server):
    picture = {"type": "image_url", "image_url": {"url": address(drawn(60, 40))}}
    chats = [
        server.chat("Hello", logprobs=True, temperature=1, seed=1),
        server.chat("Hello", tools=TOOLS, tool_choice="required", max_tokens=40),
        server.chat([{"role": "user", "content": [picture]}]),
    ]
    said = [(own.choices[0].message.content, own.choices[0].logprobs, own.usage) for own in chats]
    said += (chunk.choices for chunk in server.complete("Hello 世界", stream=True))
    said += server.client.embeddings.create(model="embed", input="Hello").data
    said += (server.http.post("/v1/cache/explain", json={"prompt": "Hello"}).json(),)
    said += (server.http.post("/v1/completions", json={"max_tokens": "many"}).status_code,)
    return [*said, server.metric("prompt_tokens_total"), server.reset()]


def with_an_end_token(model, folder):
    """A copy of a random model, which can then end a grammar."""
    end = Tokenizer.from_file(str(model / "tokenizer.json")).token_to_id("<|end|>")
    return altered(model, folder, "generation_config.json", eos_token_id=end)


@pytest.mark.parametrize("kind", ["pictures", "gguf"])
def test_a_server_with_everything_on(oldest, seeing, ggufs, store, tmp_path, kind):
    model = ggufs / "qwen3.gguf"
    if kind == "pictures":
        model = with_an_end_token(seeing("smolvlm"), tmp_path / "model")
    events = {"enable_kv_cache_events": True, "endpoint": f"ipc://{tmp_path}/events"}
    (config := tmp_path / "config.yaml").write_text(f"kv-events-config: {json.dumps(events)}")
    flags = ["--config", str(config), "--cache-dir", str(tmp_path), "--cache-url", store.url]
    flags += ["--pooling-models", f"embed={EMBEDDER}", "--no-compute-next-turns"]
    flags += ["--chat-template", TEMPLATES["hermes"]] * (kind == "gguf")
    with serving(model, *flags, start=oldest) as old:
        results = exercise(old)
    assert "Traceback" not in "".join(old.launched.log)
    with serving(model, *flags) as new:
        assert exercise(new) == results
