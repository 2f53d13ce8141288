"""The public surface as a set of lines, found the way that a user would find it."""

import inspect
import json
import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import reprise
from tests.compatibility import traffic
from tests.compatibility.traffic import CHAT, GREEDY, RELEASE, RULES, TOOL, run_command

TOKENIZER_METHODS = """__call__ encode decode batch_decode tokenize get_vocab convert_ids_to_tokens
    convert_tokens_to_ids apply_chat_template"""
COMMANDS = ["serve", "chat", "analyze", "top", "bench", "simulate"]
COMMANDS += [f"cache {name}" for name in ("warm", "pin", "unpin", "ls", "clear", "migrate")]
# Every metric and tier is on.
FLAGS = "--speculative-config", '{"method": "ngram"}', "--tool-call-parser", "hermes"


def library():
    for name in reprise.__all__:
        yield f"python {name}"
        if inspect.isclass(value := getattr(reprise, name)):
            yield from _members(name, value)
    llm = reprise.LLM(RELEASE / "models" / "full", num_gpu_blocks_override=64)
    for name in TOKENIZER_METHODS.split():
        yield from _parameters(f"tokenizer.{name}", getattr(llm.get_tokenizer(), name))
    (result,) = llm.generate("Hello", use_tqdm=False)
    yield from (f"python metrics.{name}" for name in dir(result.metrics) if name[0] != "_")


def _members(name, kind):
    if issubclass(kind, Exception):
        bases = (base for base in kind.__mro__ if base.__module__ == "builtins")
        yield from (f"python {name} is a {base.__name__}" for base in bases)
    elif issubclass(kind, dict):
        yield from (f"python {name}[{key}]" for key in kind.__annotations__)
    else:
        yield from _parameters(name, kind)
        for member, value in inspect.getmembers(kind):
            if not member.startswith("_"):
                yield f"python {name}.{member}"
                if inspect.isfunction(value):
                    yield from _parameters(f"{name}.{member}", value)


def _parameters(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        bare = parameter.replace(annotation=parameter.empty)
        yield f"python {name}({bare})"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"python {name}({parameter.name}) is argument {place}"


def commands():
    for command in COMMANDS:
        for row in run_command(*command.split(), "--help").splitlines():
            if not (found := re.match(r"[\W ]*?(?:[A-Z_-]+ +)?((?:--[\w-]+ +)+)", row)):
                continue
            flags = found[1].split()
            yield from (f"command {command} {flag}" for flag in flags)
            for kind, values in re.findall(r"\[(choices|default|env var): (.*?)\]", row):
                for value in set(values.split(", ")) - {"()", "False"}:
                    yield f"command {command} {flags[0]} {kind}: {value}"


def environment():
    """The variables that the source names. Their effects are tested with their features."""
    names = r'"((?:VLLM|REPRISE)_\w+|HF_TOKEN|PYTHONHASHSEED|XDG_CACHE_HOME)"'
    for path in Path(reprise.__file__).parent.rglob("*.py"):
        yield from (f"environment {name}" for name in re.findall(names, path.read_text()))


def routes(client):
    schema = client.get("/openapi.json").json()
    for path, methods in schema["paths"].items():
        for method, operation in methods.items():
            name = f"route {method.upper()} {path}"
            yield name
            yield from (f"{name} ?{own['name']}" for own in operation.get("parameters", ()))
            for content in operation.get("requestBody", {}).get("content", {}).values():
                yield from _fields(f"{name} ", content["schema"], schema["components"]["schemas"])
    for path in ("/v1/embeddings", "/pooling", "/classify", "/score", "/v1/rerank"):
        yield f"route POST {path} is answered: {client.post(path).status_code != 404}"
    yield f"route GET /dashboard is answered: {client.get('/dashboard').status_code == 200}"


def _fields(path, schema, definitions):
    if name := schema.get("$ref", "").rpartition("/")[2]:
        schema = definitions[name] | schema
    for value in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield f"{path} may be {json.dumps(value)}"
    if schema.get("default") is not None:
        yield f"{path} defaults to {json.dumps(schema['default'])}"
    for name, field in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from _fields(f"{path}.{name}", field, definitions)
    for part in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), schema.get("items")):
        if part:
            yield from _fields(path, part, definitions)


def replies(client):
    forced = {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"}
    posts = [(route, body) for _, route, body in traffic.REQUESTS]
    posts += [("/v1/chat/completions", {"messages": CHAT, "max_tokens": 99, "seed": 1} | forced)]
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    posts += [(route, body | streamed) for route, body in posts if "/cache/" not in route]
    posts += [
        ("/v1/completions", GREEDY | {"prompt": RULES, "prompt_logprobs": 1}),
        ("/v1/completions", {"prompt": RULES, "n": 0}),
        ("/v1/messages", {}),
        ("/v1/messages/count_tokens", {"messages": CHAT[1:]}),
        ("/v1/cache/explain", {"prompt": RULES[:40] + "!" + RULES[40:]}),
        ("/tokenize", {"prompt": RULES, "return_token_strs": True}),
        ("/detokenize", {"tokens": [70]}),
        ("/dashboard/data", {}),
    ]
    for route, body in posts:
        text = client.post(route, json=body).text
        for event in re.findall(r"^data: (\{.*)", text, re.MULTILINE) or [text]:
            yield from _keys(f"reply {route} ", json.loads(event))
        yield from (f"reply {route} {line}" for line in re.findall(r"^event: .*", text, re.M))
    for route in ("/v1/models", "/version", "/load", "/v1/cache"):
        yield from _keys(f"reply {route} ", client.get(route).json())


def metrics(client):
    for family in text_string_to_metric_families(client.get("/metrics").text):
        yield f"metric {family.name} is a {family.type}"
        for sample in family.samples:
            for label, value in sample.labels.items():
                yield f"metric {sample.name} {label}"
                if label in ("le", "reason", "tier", "source", "finished_reason"):
                    yield f"metric {sample.name} {label}={value}"


def printed_json(client, folder):
    trace = folder / "trace.jsonl"
    trace.write_text('{"input_length": 1024, "hash_ids": [1, 2]}\n' * 2)
    url, key = str(client.base_url), ("--api-key", traffic.KEYS[0])
    brief = "--workloads", "no-reuse", "--prefix-tokens", 4, "--output-tokens", 1
    for name, arguments in (
        ("simulate", [trace]),
        ("simulate", [trace, "--capacity-blocks", 4, "--replicas", 2]),
        ("cache ls", ["--url", url, *key]),
        ("cache ls", ["--cache-dir", folder / "cache"]),
        ("bench", [url, *key, *brief]),
    ):
        printed = run_command(*name.split(), *arguments, "--json")
        yield from _keys(f"json {name} ", json.loads(printed))


def _keys(path, value):
    if isinstance(value, list):
        for item in value:
            yield from _keys(path, item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key.isidentifier() and not path.endswith("top_logprobs"):  # Not a token.
                yield f"{path}.{key}"
                yield from _keys(f"{path}.{key}", item)


def describe(folder):
    """The whole surface. `folder` is for scratch files."""
    lines = {*library(), *commands(), *environment()}
    with traffic.serving("full", "--cache-dir", folder / "cache", *FLAGS) as client:
        return lines | {
            *routes(client),
            *replies(client),
            *metrics(client),
            *printed_json(client, folder),
        }
