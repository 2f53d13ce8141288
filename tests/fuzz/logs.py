"""Whatever a log or a trace holds, it is replayed, or its bad lines are named."""

import gzip
import json
import tempfile
from contextlib import suppress
from functools import cache
from io import BufferedReader, BytesIO
from pathlib import Path
from unittest.mock import patch

from reprise.cli.analyze import _processor
from reprise.errors import InvalidValue
from reprise.insight.replay.entries import tokenized
from reprise.insight.replay.log import CacheSettings, LogReplay
from reprise.insight.replay.trace import hit_tokens, read_trace
from reprise.insight.reports.terminal import bad_lines
from reprise.models.hub import open_model
from reprise.records import scan_records
from reprise.server.logs.reader import LogReader
from tests.fuzz.choices import DEEP, Choices
from tests.insight.logs import TOOLS, as_lines, chat

CHAT = chat("Be brief.", "Hi", model="m", cache_salt="s", truncate_prompt_tokens=9)
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
CALLED = {"role": "assistant", "content": None, "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "c", "content": "1"}
USE = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}
ITEM = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
BLOCKS = {"system": "S", "messages": [{"role": "user", "content": [{"type": "text", "text": "A"}]}]}
SETUP = {"run": "r", "block_size": 16, "blocks": 9, "step_tokens": 64, "max_model_len": 99}
SETUP |= {"layout": {"block": 1}, "eviction_policy": "lru", "caching": True}
SETUP |= dict.fromkeys(["tiered", "sort_tools"], False)
SETUP |= dict.fromkeys(["default_chat_template_kwargs", "tool_call_parser", "reasoning_parser"])
OWN = {"reprise": SETUP, "tenant": "t", "resets": 0, "prompt_tokens": 9, "cached_tokens": 0}
OWN |= {"computed_tokens": 9, "stops": [4], "output_token_ids": [[5, 6]], "time": 2e9}
RECORDS = [
    OWN | {"body": CHAT},
    {"messages": [*CHAT["messages"], CALLED, RESULT], "tools": TOOLS[:1]},
    {"request": CHAT, "response": {"choices": [{"message": CALLED}, {"text": "B"}]}},
    {"request": json.dumps(CHAT), "timestamp": "2025-01-01T00:00:00Z"},
    {"url": "/v1/messages", "body": BLOCKS, "response": {"content": [USE]}},
    {"body": {"instructions": "S", "input": "A"}, "response": {"output": [ITEM]}},
    {"requests": [{"params": BLOCKS}]},
    {"prompt": "A", "response": {"choices": [{"text": "B"}]}},
    {"prompt": [[1, 2], [3]], "truncate_prompt_tokens": -1},
    {"system": "S", "conversations": [{"from": who, "value": "A"} for who in ("human", "gpt")]},
    {"http": {"a.b": [CHAT]}},
]
CALLS = [{"timestamp": 5, "input_length": 5, "output_length": 1, "hash_ids": [1, "2", 3]}] * 2
FRAGMENTS = [*(bytes([byte]) for byte in b'{}[]",:\\ \n\r\t\x009\xff'), b"\\ud800", b'{"a":']
FRAGMENTS += ["é".encode(), "\ufeff".encode(), b"{\n "]
CACHE = CacheSettings(
    block_size=4, whole_blocks=False, blocks=64, eviction_policy="lru", layout=None
)


@cache
def processor():
    model = open_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    return _processor(model, model.tokenizer(), None, 99, {}, hybrid=False)


def check(data):
    choices = Choices(data)
    use, stock = choices.pick([(as_log, RECORDS)] * 3 + [(as_trace, CALLS)])
    records = [choices.altered(choices.pick(stock), stock) for _ in range(2)]
    write = choices.pick([as_lines, json.dumps, lambda own: json.dumps(own, indent=1)])
    content = write(records).encode()
    with patch("reprise.records._CHUNK", 1 + choices.below(64)):
        assert json.dumps([record for _, record in scan(content)]) == json.dumps(records)
        depth = choices.below(1000)
        content = content.replace(json.dumps(DEEP).encode(), b"[" * depth + b"]" * depth)
        if choices.below(4) == 3:
            content = choices.spliced(choices.pick([bytes, gzip.compress])(content), FRAGMENTS)
        lines = [line for line, _ in scan(content)]
    assert lines == sorted(set(lines))
    use(content, choices)


def scan(content):
    return scan_records(BufferedReader(BytesIO(content)))


def as_log(content, choices):
    reader = LogReader(processor(), choices.pick([None] * 6 + ["request", "http.a.b.0"]))
    LogReplay(tokenized(reader.entries(scan(content)), processor().tokenizer), CACHE)
    bad_lines(reader.bad_lines).encode()


def as_trace(content, _):
    with tempfile.NamedTemporaryFile() as file, suppress(InvalidValue):
        Path(file.name).write_bytes(content)
        trace = read_trace(Path(file.name), 2)
        assert 0 <= hit_tokens(trace, 4, "hit-density") <= trace.prompt_tokens
