import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import openai
import pytest

from reprise import InvalidValue
from reprise.bench.launch import launch
from reprise.server.listening import bind
from reprise.server.settings import ServerSettings
from tests.processes import run_reprise
from tests.server.harness import cached, serving, wait_until
from tests.support import tokens


def refusal(*arguments):
    done = run_reprise("serve", *arguments, check=False)
    assert done.returncode
    assert "Traceback" not in done.stderr
    return done.stderr


def test_vllms_flags(babbler):
    flags = """--host 127.0.0.1 --enable-prefix-caching --block-size 128 --max_model_len=1K
        --prefix-caching-hash-algo sha256_cbor --max-num-seqs 4 --max-num-batched-tokens 2k
        --kv-cache-memory-bytes 64M --gpu-memory-utilization 0.5 --dtype float32 --revision main
        --served-model-name my_model --generation-config vllm --enable-prompt-tokens-details"""
    template = "--chat-template", "{{ messages[0].content }}"
    with serving(babbler, *flags.split(), *template, start=launch) as server:
        (model,) = server.client.models.list()
        assert (model.id, model.max_model_len) == ("my_model", 1024)
        assert server.chat("Hello").usage.prompt_tokens == 1
        assert [cached(server.complete(tokens(50))) for _ in range(2)] == [0, 49]


def test_caching_off(tiny):
    with serving(tiny, "--no-enable-prefix-caching") as server:
        assert [cached(server.complete(tokens(50))) for _ in range(2)] == [0, 0]
        assert server.metric("prefix_cache_queries_total") == 0


def test_speculation_has_vllms_counters(tiny):
    config = '{"method": "ngram", "num_speculative_tokens": 4}'
    with serving(tiny, "--speculative-config", config) as server:
        server.complete([7] * 9, allowed_token_ids=[7], max_tokens=6)
        names = ("drafts", "draft_tokens", "accepted_tokens", "accepted_tokens_per_pos")
        assert [server.metric(f"spec_decode_num_{name}_total") for name in names] == [1, 4, 4, 4]


@pytest.mark.parametrize(
    "flags", [("--block-size", 10), ("--dtype", "fp8"), ("--max-model-len", "lots"), ("--port", -1)]
)
def test_a_bad_flag_is_named(tiny, flags):
    assert flags[0] in refusal(tiny, *flags)


def test_a_missing_file_is_named_before_the_model_loads(tiny):
    said = refusal(tiny, "--port", 0, "--warm", "absent.txt")
    assert said == "reprise: There is no file absent.txt. Check its path.\n"


def test_a_port_that_is_taken(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --host or --port" in refusal(tiny, "--port", taken.getsockname()[1])


def test_a_port_is_held_while_the_model_loads():
    with bind(ServerSettings(port=0)) as first, pytest.raises(InvalidValue, match="Cannot listen"):
        bind(ServerSettings(port=first.getsockname()[1]))


def test_what_the_shutdown_timeout_cuts_gets_an_error(babbler):
    with serving(babbler, "--shutdown-timeout", 0) as server, ThreadPoolExecutor(1) as pool:
        long = {"max_tokens": 8000, "n": 8}
        whole = pool.submit(server.complete, "Hi", **long)
        stream = server.complete("Hi", stream=True, **long)
        wait_until(lambda: server.metric("num_requests_running") == 16)
        uploading = HTTPConnection(urlsplit(server.url).netloc)
        uploading.request("POST", "/v1/messages", "{", {"Content-Length": "2"})
        assert server.http.get("/health").is_success
        server.launched.process.terminate()
        with closing(uploading):
            cut = uploading.getresponse()
            assert (cut.status, json.load(cut)["error"]["type"]) == (503, "overloaded_error")
        for finish in (lambda: list(stream), whole.result):
            with pytest.raises(openai.APIError, match="shutting down"):
                finish()
        assert server.launched.process.wait() == 0
        assert "Traceback" not in server.launched.process.stderr.read_text()
