"""The requests behind the recorded release. Changing one invalidates the recording."""

import contextlib
import io
import json
import sys
from pathlib import Path
from unittest import mock

import httpx2
from rich.console import Console

from reprise.cli import app, main
from tests.processes import fork_server

RELEASE = Path(__file__).parents[1] / "fixtures" / "release-818d25d"
MODELS = ("full", "sliding", "recurrent")
KEYS = ("alice", "bob")
RULES = "Answer in one line, and never guess. Say so if you do not know."
QUESTION = {"role": "user", "content": "Name a colour."}
CHAT = [{"role": "system", "content": RULES}, QUESTION]
TOOL = {"name": "now", "parameters": {"type": "object", "properties": {}}}
GREEDY = {"temperature": 0, "max_tokens": 3, "ignore_eos": True}
SCORED = GREEDY | {"logprobs": 1, "return_token_ids": True}
MARKED = [{"type": "text", "text": RULES, "cache_control": {"type": "ephemeral"}}]

# Each is an API key, a route and a body.
REQUESTS = [
    ("alice", "/v1/completions", SCORED | {"prompt": RULES}),
    ("alice", "/v1/completions", SCORED | {"prompt": RULES, "cache_salt": "pepper"}),
    ("bob", "/v1/completions", SCORED | {"prompt": RULES}),
    ("bob", "/v1/completions", SCORED | {"prompt": RULES[:50] + " Be kind, too."}),
    ("bob", "/v1/completions", SCORED | {"prompt": list(range(40)), "n": 2}),
    ("bob", "/v1/cache/pin", {"prompt": RULES[::-1], "ttl": "30d"}),
    ("alice", "/v1/chat/completions", GREEDY | {"messages": CHAT, "logprobs": True}),
    ("alice", "/v1/responses", {"input": CHAT, "temperature": 0, "max_output_tokens": 3}),
    ("alice", "/v1/messages", GREEDY | {"system": MARKED, "messages": [QUESTION]}),
    ("alice", "/v1/cache/warm", {"system": RULES}),
]


@contextlib.contextmanager
def serving(model, *flags, folder=None):
    """A client of a server whose arithmetic is the same on every processor."""
    flags = "--num-gpu-blocks-override", "256", "--served-model-name", model, *map(str, flags)
    with (
        mock.patch.dict("os.environ", REPRISE_CPU_ISA="portable"),
        fork_server(
            str(folder or RELEASE / "models" / model), *flags, "--seed", "0", "--api-key", *KEYS
        ) as server,
        httpx2.Client(base_url=server.url, headers={"x-api-key": KEYS[0]}, timeout=120) as client,
    ):
        yield client
        client.close()
        server.process.terminate()  # So that it finishes its writes.
        assert server.process.wait() == 0


def send_requests(client):
    """The replies, without what differs from run to run."""
    replies = []
    for key, route, body in REQUESTS:
        reply = client.post(route, json=body, headers={"x-api-key": key})
        assert reply.status_code == 200, reply.text
        replies.append(without(reply.json(), "id", "created", "created_at", "completed_at"))
    return without(replies, "pinned_until")


def list_prefixes(client):
    """Each key's prefixes, with whether they are pinned."""
    listings = (client.get("/v1/cache", headers={"x-api-key": key}).json() for key in KEYS)
    return [
        sorted([p["id"], p["tokens"], bool(p["pinned_until"])] for p in listing["prefixes"])
        for listing in listings
    ]


def without(value, *names):
    if isinstance(value, dict):
        return {name: without(item, *names) for name, item in value.items() if name not in names}
    return [without(item, *names) for item in value] if isinstance(value, list) else value


def run_command(*arguments):
    """What `reprise` prints, without the cost of a new process."""
    with (
        mock.patch.object(sys, "argv", ["reprise", *map(str, arguments)]),
        mock.patch.dict("os.environ", COLUMNS="1000"),
        mock.patch.object(app, "_console", Console(width=1000)),  # It keeps its first width.
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        try:
            main()
        except SystemExit as stop:
            if stop.code:
                raise
    return printed.getvalue()


def analyses(model):
    """Of the recorded log: with its own settings, in a small cache, and as vLLM would hit."""
    log, folder = RELEASE / "logs" / f"{model}.jsonl", RELEASE / "models" / model
    return [
        json.loads(run_command("analyze", log, "--model", folder, "--per-request", *flags))
        for flags in ((), ("--num-gpu-blocks-override", 24), ("--whole-blocks",))
    ]
