"""Run the real Codex, Claude Code and opencode against a real server, and show what each turn hit.

    npm install --global @openai/codex @anthropic-ai/claude-code opencode-ai
    python benchmarks/agents.py [codex] [claude] [opencode]

No small model can drive them, so the model's tokens are scripted: it reads a file, edits it, looks
at a screenshot, and then reads until the context is full. The agent must compact and go on. All the
rest is the server as it is, with the settings of docs/agents.md. Usage reports are turned off.
"""

import argparse
import base64
import json
import os
import socket
import subprocess
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import uvicorn

from reprise.config import EngineConfig
from reprise.engine.loader import load
from reprise.engine.observer import Observer
from reprise.models.hub import open_model
from reprise.server.app import create_app
from reprise.server.served import Served
from reprise.server.settings import ServerSettings
from reprise.text.chat.normalize import tool_call
from reprise.text.diff import common_prefix_len
from reprise.text.formats.calls import HERMES

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = Path(__file__).parents[1] / "tests" / "templates" / "hermes.jinja"
CONTEXT, LONG_READS, DONE = 65536, 24, "All is done."
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk"
PIXEL += "+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
QUIET = """DO_NOT_TRACK DISABLE_TELEMETRY DISABLE_ERROR_REPORTING DISABLE_AUTOUPDATER
    CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC OPENCODE_DISABLE_AUTOUPDATE OPENCODE_DISABLE_SHARE
    OPENCODE_DISABLE_MODELS_FETCH OPENCODE_DISABLE_LSP_DOWNLOAD OPENCODE_DISABLE_DEFAULT_PLUGINS"""
TASK = "Mend notes.txt."
ASKS_FOR_SUMMARY = "CHECKPOINT COMPACTION", "TEXT ONLY"  # Codex's words, and Claude Code's.


def codex(url, home, work, believed):
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(f"""
        model = "gpt-5.5"
        model_provider = "reprise"
        model_context_window = {believed}
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        otel.metrics_exporter = "none"
        model_providers.reprise = {{ name = "Reprise", base_url = "{url}/v1" }}
        """)
    patch = "*** Begin Patch\n*** Update File: notes.txt\n@@\n-wrong\n+right\n*** End Patch"
    calls = [
        ("tool_search", {"query": "goal"}),
        ("goals.get_goal", {}),
        ("exec_command", {"cmd": "cat notes.txt"}),
        ("apply_patch", {"input": patch}),
        ("view_image", {"path": str(work / "shot.png")}),
        *(("exec_command", {"cmd": f"cat {n}.txt"}) for n in range(LONG_READS)),
    ]
    command = ["codex", "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", TASK]
    return command, {}, calls


def claude(url, home, work, believed):
    settings = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "none",
        "ANTHROPIC_MODEL": "local",
    }
    settings |= {"CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(believed)}
    settings |= {"CLAUDE_CODE_MAX_OUTPUT_TOKENS": "4096"}
    notes = {"file_path": str(work / "notes.txt")}
    calls = [
        ("ToolSearch", {"query": "select:CronList"}),
        ("CronList", {}),
        ("Read", notes),
        ("Edit", notes | {"old_string": "wrong", "new_string": "right"}),
        ("Read", {"file_path": str(work / "shot.png")}),
        *(("Read", {"file_path": str(work / f"{n}.txt")}) for n in range(LONG_READS)),
    ]
    return ["claude", "--permission-mode", "acceptEdits", "-p", TASK], settings, calls


def opencode(url, home, work, believed):
    model = {"limit": {"context": believed, "output": 4096}}
    model["modalities"] = {"input": ["text", "image"], "output": ["text"]}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}}
    providers = {"reprise": provider | {"models": {"local": model}}}
    (work / "opencode.json").write_text(
        json.dumps({"model": "reprise/local", "provider": providers})
    )
    notes = {"filePath": str(work / "notes.txt")}
    calls = [
        ("read", notes),
        ("edit", notes | {"oldString": "wrong", "newString": "right"}),
        ("read", {"filePath": str(work / "shot.png")}),
        *(("read", {"filePath": str(work / f"{n}.txt")}) for n in range(LONG_READS)),
    ]
    return ["opencode", "run", TASK], {}, calls


AGENTS = {agent.__name__: agent for agent in (codex, claude, opencode)}


class Script(Observer):
    """Gives each request its answer, and notes how much of the turn before it has hit."""

    def __init__(self, tokenizer):
        self.calls, self.counts, self.statuses = [], Counter(), Counter()
        self._tokenizer, self._last = tokenizer, []

    def on_admit(self, state, restored):
        request, fmt = state.request, state.request.reply_format
        ending = request.prompt.rpartition("<|im_start|>user")[2]
        is_aside = not fmt.tools or any(words in ending for words in ASKS_FOR_SUMMARY)
        if is_aside:
            text = "<summary>Files were read.</summary>"
            self.counts["summaries and titles"] += 1
        else:
            text = HERMES.write([tool_call("", *self.calls.pop(0))]) if self.calls else DONE
            self._count_turn(state)
        if fmt.starts_in_reasoning:
            text = f"I will go on.\n</think>\n\n{text}"
        answer = self._tokenizer.encode(text, add_special_tokens=False)
        state.branches[0].sampler.forced += [*answer, self._tokenizer.eos_token_id]
        if not is_aside:
            self._last = [*request.chain.tokens, *answer]

    def _count_turn(self, state):
        tokens, last = state.request.chain.tokens.tolist(), self._last
        shared = common_prefix_len(tokens, last)
        assert state.cached_tokens >= min(shared, len(tokens) - 1)
        if len(tokens) < len(last):
            self.counts["compactions"] += 1
        elif last and shared == len(last):
            self.counts["turns that reused all of the last"] += 1
        elif last:
            self.counts["turns that changed the history"] += 1
            for own in (last, tokens):
                print("   ", repr(self._tokenizer.decode(own[max(0, shared - 8) : shared + 16])))


def serve(folder):
    """A model of one small layer, since its own choice of tokens is never used."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = {"model_type": "llama", "num_attention_heads": 1, "vocab_size": 49152} | sizes
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    tokenizer = str(open_model(TOKENIZER).path)
    settings = EngineConfig(load_format="dummy", tokenizer=tokenizer, chat_template=str(TEMPLATE))
    processor, engine = load(str(folder), settings)
    engine.observers.append(script := Script(engine.tokenizer))
    app = create_app(
        "local", ServerSettings(served_model_name=("local", "gpt-5.5")), Served((processor, engine))
    )

    async def counting(scope, receive, send):
        async def noting(message):
            if message["type"] == "http.response.start":
                script.statuses[f"{scope['method']} {scope['path']} {message['status']}"] += 1
            await send(message)

        await app(scope, receive, noting)

    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(counting, log_level="error"))
    threading.Thread(target=server.run, args=[[listener]], daemon=True).start()
    while not server.started:
        time.sleep(0.1)
    return f"http://127.0.0.1:{listener.getsockname()[1]}", script


def run(agent, url, script, folder, believed):
    (home := folder / "home").mkdir(parents=True)
    (work := folder / "work").mkdir()
    (work / "notes.txt").write_text("wrong\n")
    (work / "shot.png").write_bytes(base64.b64decode(PIXEL))
    for n in range(LONG_READS):
        (work / f"{n}.txt").write_text(f"Line of file {n} has some plain words in it.\n" * 200)
    command, settings, script.calls = agent(url, home, work, believed)
    script.counts, script.statuses, script._last = Counter(), Counter(), []
    quiet = dict.fromkeys(QUIET.split(), "1")
    environment = (
        {"PATH": os.environ["PATH"], "HOME": str(home), "PWD": str(work)} | quiet | settings
    )
    options = {"cwd": work, "env": environment, "stdin": subprocess.DEVNULL, "timeout": 300}
    done = subprocess.run(command, capture_output=True, text=True, **options)
    is_right = DONE in done.stdout and (work / "notes.txt").read_text() == "right\n"
    print(f"{agent.__name__}: {'finished' if is_right else 'FAILED'}")
    print(*(f"    {n:3} {name}" for name, n in (script.counts + script.statuses).items()), sep="\n")
    if not is_right:
        print(done.stdout[-600:], done.stderr[-600:])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("agents", nargs="*", default=list(AGENTS))
    parser.add_argument(
        "--believed",
        type=int,
        default=CONTEXT,
        help="the context that the agents are told of. With more, they meet an overflow.",
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=Path.home()) as folder:
        url, script = serve(Path(folder))
        for name in arguments.agents:
            run(AGENTS[name], url, script, Path(folder, name), arguments.believed)


if __name__ == "__main__":
    main()
