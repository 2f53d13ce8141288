"""The commands, given a GGUF."""

import json
import subprocess
import sys

import pytest

from reprise import LLM
from reprise.cli import app
from reprise.models.gguf import checkpoint
from tests.cli.test_bench import SHORT
from tests.models.gguf.files import rewritten
from tests.processes import run_reprise
from tests.server.harness import cached, serving
from tests.support import greedy

MESSAGES = [{"role": "user", "content": "Hello world 1234567. " * 9}]


def test_serve_starts_with_vllms_flags_and_restarts_warm(ggufs, tmp_path):
    path = ggufs / "gemma4.gguf"
    (result,) = LLM(path).chat(MESSAGES, greedy(8, ignore_eos=False), use_tqdm=False)
    (base := tmp_path / "base").mkdir()
    (base / "tokenizer.json").write_bytes((ggufs / "gemma4.json").read_bytes())
    template = {"chat_template": LLM(path).get_tokenizer().chat_template, "eos_token": "<eos>"}
    (base / "tokenizer_config.json").write_text(json.dumps(template))
    replies = []
    for flags in (), ("--load-format", "gguf", "-q", "gguf", "--tokenizer", base):
        with serving(path, "--cache-dir", tmp_path / "cache", *flags) as server:
            replies.append(server.chat(MESSAGES, max_tokens=8))
            server.launched.process.terminate()  # So that it finishes its writes.
            server.launched.process.wait(100)
    assert {reply.choices[0].message.content for reply in replies} == {result.outputs[0].text}
    assert cached(replies[0]) == 0 < cached(replies[1])


def test_analyze_reads_no_weights(ggufs, tmp_path, capsys, monkeypatch):
    path, log = ggufs / "qwen35.gguf", tmp_path / "log.jsonl"
    length = len(LLM(path).get_tokenizer().apply_chat_template(MESSAGES))
    monkeypatch.delattr(checkpoint, "read_weight")
    log.write_text(f"{json.dumps({'messages': MESSAGES})}\n" * 2)
    arguments = "analyze", log, "--model", path, "--per-request", "--kv-cache-memory-bytes", "1G"
    app(list(map(str, arguments)), result_action="return_value", exit_on_error=False)
    first, second = json.loads(capsys.readouterr().out)["per_request"]
    assert (first["prompt_tokens"], first["hit_tokens"]) == (length, 0)
    assert second["hit_tokens"] == length - 1


@pytest.mark.slow
def test_chat(ggufs):
    command = [sys.executable, "-m", "reprise", "chat", ggufs / "qwen3.gguf", "--max-tokens=4"]
    shown = subprocess.check_output(command, input="Hello\nAgain\n", text=True)
    assert shown.count("prompt tokens cached") == 2


@pytest.mark.slow
def test_bench(ggufs, tmp_path):
    path = rewritten(ggufs / "qwen3.gguf", tmp_path / "m.gguf", {"qwen3.context_length": 32768})
    done = run_reprise("bench", path, "--workloads", "system-prompt", "--json", *SHORT)
    rates = {row["server"]: row["hit_rate"] for row in json.loads(done.stdout)["results"]}
    assert rates["caching off"] == 0 < rates["caching on"]
