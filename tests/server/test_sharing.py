"""Keys, web pages, limits and stopping: what makes a server safe to share."""

import asyncio
import json
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from http.client import HTTPResponse
from resource import RLIMIT_NOFILE
from urllib.parse import urlsplit

import httpx2
import openai
import psutil
import pytest

from reprise.bench.launch import launch
from reprise.server.http.access import MAX_QUEUED_BYTES, _digest
from reprise.server.http.json_io import MAX_BODY_BYTES
from reprise.server.http.threads import THREADS_FOR_EACH_KEY, current_share, in_thread
from tests.server.harness import Server, cached, serving, wait_until
from tests.support import tokens

P = tokens(100)


@pytest.fixture(scope="module")
def keyed(babbler):
    with serving(babbler, "--api-key", "ada", "bob", "--max-num-queued-reqs", "2") as server:
        yield server


@pytest.fixture
def ada(keyed):
    return Server(keyed.launched, "ada")


@pytest.fixture
def bob(keyed):
    return Server(keyed.launched, "bob")


def test_a_key_guards_all_but_health_and_metrics(keyed, ada):
    paths = ada.http.get("/openapi.json").json()["paths"]
    statuses = {
        path: keyed.http.request(method, path).status_code
        for path, methods in paths.items()
        for method in methods
    }
    assert {path for path, status in statuses.items() if status != 401} == {
        "/health",
        "/ping",
        "/metrics",
    }
    assert keyed.http.post("/v1/messages").json()["error"]["type"] == "authentication_error"
    for headers in ({"x-api-key": "bob"}, {"Authorization": "bearer bob"}):
        assert httpx2.get(f"{keyed.url}/v1/models", headers=headers).is_success
    for key in (b"", b"bo", b"bobb", b"\xff"):
        assert httpx2.get(f"{keyed.url}/v1/models", headers={"x-api-key": key}).status_code == 401


def test_each_key_has_its_own_cache_and_resets_only_that(ada, bob):
    assert [cached(tenant.complete(P)) for tenant in (ada, bob, ada, bob)] == [0, 0, 99, 99]
    for salt in ("ada", _digest(b"ada")):
        assert cached(bob.complete(P, cache_salt=salt)) == 0
    with ada.complete("Busy", stream=True, max_tokens=7000) as running:
        next(running)
        assert bob.http.get("/load").json() == {"server_load": 0}
        assert bob.reset()
    assert [cached(tenant.complete(P)) for tenant in (ada, bob)] == [99, 0]


def test_keys_can_share_one_cache(babbler, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "overridden")
    with serving(babbler, "--api-key=ada", "--api-key=bob", "--share-cache-across-keys") as server:
        ada, bob = Server(server.launched, "ada"), Server(server.launched, "bob")
        assert [cached(tenant.complete(P)) for tenant in (ada, bob)] == [0, 99]
        assert bob.reset()
        assert cached(ada.complete(P)) == 0


def test_a_key_from_the_environment(tiny, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "ada")
    with serving(tiny) as server:
        assert server.http.get("/version").status_code == 401
        assert Server(server.launched, "ada").http.get("/version").is_success


def test_a_full_queue_refuses_its_own_tenant_alone(ada, bob):
    with ada.complete(["One", "Two"], stream=True, max_tokens=8000, n=4):
        with pytest.raises(openai.InternalServerError, match="queue is full") as refusal:
            ada.complete(P)
        assert (refusal.value.status_code, refusal.value.response.headers["Retry-After"]) == (
            503,
            "1",
        )
        assert bob.complete(P).choices
    wait_until(lambda: not ada.metric("num_requests_running"))
    assert ada.complete(P).choices


def test_bodies_that_fill_the_queue_are_refused_for_their_own_tenant_alone(babbler):
    with serving(babbler, "--api-key", "ada", "bob") as server, ExitStack() as uploads:
        ada, bob = Server(server.launched, "ada"), Server(server.launched, "bob")
        for _ in range(MAX_QUEUED_BYTES // MAX_BODY_BYTES + 1):
            with suppress(ConnectionError):
                uploads.enter_context(send(ada, " " * (MAX_BODY_BYTES - 1), MAX_BODY_BYTES, "ada"))
        wait_until(lambda: server.metric("admission_rejections_total"))
        assert bob.http.post("/v1/completions", json={"prompt": "Hi", "x": " " * 2**20}).is_success
        uploads.close()
        body = {"prompt": "Hi", "x": " " * 2**20}
        wait_until(lambda: ada.http.post("/v1/completions", json=body).is_success)
        assert "Traceback" not in server.launched.process.stderr.read_text()


def test_a_body_fills_the_queue_with_the_memory_that_its_values_take(babbler):
    keys = "ada", "ada", "ada", "bob"
    body = {"prompt": "Hi", "stream": True, "max_tokens": 8000, "n": 8, "ignore_eos": True}
    padded = json.dumps(body | {"x": [0] * 1_750_000, "y": [[]] * 250_000})  # 6 MB, or 100 parsed.
    with serving(babbler, "--api-key", "ada", "bob") as server, ExitStack() as streams:
        statuses = [streams.enter_context(send(server, padded, key=key)).recv(12) for key in keys]
        assert [int(status[-3:]) for status in statuses] == [200, 200, 503, 200]


def test_prompts_that_fill_the_queue_refuse_a_request_that_was_on_its_way(ada):
    body = json.dumps({"prompt": ["Three", "Four"]})
    with send(ada, body[:-1], len(body), "ada") as late:
        assert ada.http.get("/load").json() == {"server_load": 0}
        with ada.complete(["One", "Two"], stream=True, max_tokens=8000, n=4):
            late.sendall(b"}")
            assert late.recv(12) == b"HTTP/1.1 503"
    wait_until(lambda: not ada.metric("num_requests_running"))


def test_a_key_has_only_its_share_of_the_threads():
    async def flood_and_ask():
        async def as_key(share, work):
            current_share.set(share)
            return await in_thread(work)

        ada, bob = (asyncio.Semaphore(THREADS_FOR_EACH_KEY) for _ in range(2))
        flood = asyncio.gather(*(as_key(ada, answered.wait) for _ in range(100)))
        await asyncio.wait_for(asyncio.create_task(as_key(bob, answered.set)), 60)
        return await flood

    answered = threading.Event()
    with ThreadPoolExecutor(1) as own_loop:  # Playwright may have left one running on this thread.
        assert own_loop.submit(asyncio.run, flood_and_ask()).result() == [True] * 100


def test_the_limit_of_open_files_is_raised_and_then_shared(babbler, tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nulimit -Sn 100; ulimit -Hn 168; exec "{sys.executable}" "$@"')
    python.chmod(0o700)
    limited = serving(babbler, "--api-key", "ada", "bob", start=partial(launch, python=python))
    with limited as server, ExitStack() as connections:
        assert psutil.Process(server.launched.process.pid).rlimit(RLIMIT_NOFILE) == (168, 168)
        ada, bob = Server(server.launched, "ada"), Server(server.launched, "bob")
        flood = [connections.enter_context(send(ada, "{", 2, "ada")) for _ in range(200)]
        assert flood[-1].recv(12) == b"HTTP/1.1 503"
        assert bob.complete(P).choices
        assert server.http.get("/health").is_success


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Host": "page.example"}, 403),
        ({"Host": "127.0.0.1.page.example", "Origin": "http://127.0.0.1.page.example"}, 403),
        ({"Host": "["}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
    ],
)
def test_a_web_page_cannot_drive_a_keyless_server(server, headers, status):
    assert server.http.post("/reset_prefix_cache", headers=headers).status_code == status


def test_an_allowed_origin_gets_cors(tiny):
    with serving(tiny, "--allowed-origins", '["https://app.example"]') as server:
        page = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
        for method in ("OPTIONS", "POST"):
            response = server.http.request(method, "/reset_prefix_cache", headers=page)
            assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (
                200,
                page["Origin"],
            )
        assert server.http.get("/health", headers={"Host": "app.example"}).is_success
        assert (
            server.http.get("/health", headers={"Origin": "https://a.example"}).status_code == 403
        )


def send(server, body, length=None, key="none"):
    """A connection that has sent a completion request, and reads nothing until told."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", urlsplit(server.url).port))
    head = "POST /v1/completions HTTP/1.1\r\nConnection: close\r\nContent-Type: application/json"
    head += f"\r\nx-api-key: {key}"
    connection.sendall(f"{head}\r\nContent-Length: {length or len(body)}\r\n\r\n{body}".encode())
    return connection


def test_a_huge_body_is_refused_before_it_is_sent(server):
    with send(server, "", length=10**10) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    chunks = (b" " * 2**20 for _ in range(17))
    assert server.http.post("/v1/completions", content=chunks).status_code == 413


def test_a_client_that_stops_reading_is_paused_and_loses_nothing(server):
    body = {"prompt": "Hi", "n": 8, "max_tokens": 1500, "ignore_eos": True, "stream": True}
    # Each chunk repeats the id, so the sockets' buffers are soon full.
    before = server.metric("generation_tokens_total")
    with send(server, json.dumps(body | {"request_id": "x" * 2000})) as connection:
        wait_until(lambda: server.metric("generation_tokens_total") > before)
        wait_until(lambda: not server.metric("num_requests_running"))
        assert server.metric("generation_tokens_total") - before < 8 * 1500
        assert server.metric("kv_cache_usage_perc") == 0
        assert server.complete(P).choices
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**20)
        with HTTPResponse(connection) as response:  # A chunk may end anywhere in an event.
            response.begin()
            assert response.read().count(b"data: {") == 8 * 1500


def test_sigterm_lets_running_requests_finish(babbler):
    with serving(babbler) as server, server.complete(P, stream=True, max_tokens=1000) as stream:
        next(stream)
        server.launched.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].usage.completion_tokens == 1000
        assert server.launched.process.wait(60) == 0


@pytest.mark.parametrize("route", ["embeddings", "audio/transcriptions", "load_lora_adapter"])
def test_what_the_server_lacks_is_refused_plainly(server, route):
    body = {"input": "text", "lora_name": "a", "lora_path": "b"}
    response = server.http.post(f"/v1/{route}", json=body)
    assert (response.status_code, "not supported" in response.text) == (400, True)
