"""A large body is checked away from the event loop, and goes when its request does."""

import gc
import threading
from types import SimpleNamespace

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from pydantic import BaseModel, field_validator

from reprise.config import EngineConfig
from reprise.engine.loader import load
from reprise.server.app import create_app
from reprise.server.http.json_io import json_router
from reprise.server.served import Served
from reprise.server.settings import ServerSettings


class Counted(BaseModel):
    items: list[int]

    @field_validator("items")
    @classmethod
    def _note_thread(cls, items):
        return [len(items), threading.get_ident()]


@pytest.mark.parametrize("path", ["/plain", "/async"])
@pytest.mark.parametrize(("size", "is_on_the_loop"), [(10, True), (5000, False)])
def test_it_is_checked_once_and_on_a_thread(path, size, is_on_the_loop):
    router, app, loop = json_router(), FastAPI(), SimpleNamespace()

    @router.post("/plain")
    def plain(body: Counted):
        return body.items

    @router.post("/async")
    async def waiting(body: Counted):
        return body.items

    async def admitted(scope, receive, send):
        loop.thread = threading.get_ident()
        await app(scope | {"state": {"enqueue": lambda _: None}}, receive, send)

    app.include_router(router)
    count, thread = TestClient(admitted).post(path, json={"items": [0] * size}).json()
    assert (count, thread == loop.thread) == (size, is_on_the_loop)


def test_it_does_not_wait_for_a_collection(tiny):
    app = create_app("m", ServerSettings(), Served(load(str(tiny), EngineConfig())))
    padded = b'{"prompt": [], "x": [%s"last"]}' % (b"0," * 5000)
    gc.disable()
    try:
        with TestClient(
            app, "http://localhost", headers={"Content-Type": "application/json"}
        ) as web:
            assert "cannot be empty" in web.post("/v1/completions", content=padded).text
            assert web.post("/v1/completions", json={"prompt": [5] * 5000}).status_code == 400
        assert not any(type(own) is list and len(own) == 5001 for own in gc.get_objects())
    finally:
        gc.enable()
