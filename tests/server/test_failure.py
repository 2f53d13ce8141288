"""An engine that is slow or broken."""

import os
import socket
import threading
from types import SimpleNamespace

import anthropic
import openai
import pytest
import uvicorn

from reprise.bench.launch import launch
from reprise.config import EngineConfig
from reprise.engine.loader import load
from reprise.server.app import create_app
from reprise.server.http import reply
from reprise.server.served import Served
from reprise.server.settings import ServerSettings
from tests.server.harness import Server, serving


@pytest.fixture
def stuck(babbler):
    """A server whose steps wait for `release`, and then fail."""
    processor, engine = load(str(babbler), EngineConfig())
    release = threading.Event()

    def run(*_):
        release.wait()
        raise KeyError("a secret")

    engine.runner.run = run
    web = uvicorn.Server(
        uvicorn.Config(create_app("m", ServerSettings(), Served((processor, engine))), ws="none")
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(SimpleNamespace(url=f"http://127.0.0.1:{listener.getsockname()[1]}"))
        server.release = release.set
        thread = threading.Thread(target=web.run, args=[[listener]])
        thread.start()
        yield server
        release.set()
        web.should_exit = True
        thread.join()


def test_a_waiting_stream_gets_keep_alives_while_health_answers(stuck, monkeypatch):
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.01)
    with stuck.http.stream(
        "POST", "/v1/completions", json={"prompt": "Hi", "stream": True}
    ) as stream:
        assert next(stream.iter_lines()) == ": keep-alive"
        assert stuck.http.get("/health").is_success


def test_when_the_engine_dies_everybody_hears_of_it(stuck):
    options = {"model": "m", "stream": True}
    hello = [{"role": "user", "content": "Hi"}]
    chat = stuck.chat(hello, stream=True)
    message = stuck.anthropic.messages.create(messages=hello, max_tokens=5, **options)
    response = stuck.client.responses.create(input="Hi", **options)
    stuck.release()

    with pytest.raises(openai.APIError, match="engine has failed"):
        list(chat)
    with pytest.raises(anthropic.APIError, match="engine has failed"):
        list(message)
    assert list(response)[-1].response.error.code == "server_error"
    health = stuck.http.get("/health")
    assert (health.status_code, "secret" in health.text) == (503, False)
    with pytest.raises(openai.InternalServerError, match="Restart the server"):
        stuck.complete("Hi")


def test_a_server_can_be_told_to_exit_when_its_engine_dies(tiny, tmp_path, monkeypatch):
    sabotage = "from reprise.engine.engine import Engine; del Engine.step"
    (tmp_path / "sitecustomize.py").write_text(sabotage)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with serving(tiny, "--exit-on-failure", start=launch) as server:
        with pytest.raises(openai.InternalServerError, match="engine has failed"):
            server.complete([1, 2, 3])
        assert server.launched.process.wait(120) == 1
