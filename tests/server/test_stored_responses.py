import json
import time
import uuid

import openai
import pytest
from fastapi import HTTPException
from openai.types.responses import ResponseItemList

from reprise.server import response_store
from reprise.server.response_store import ResponseStore
from tests.processes import run_reprise
from tests.server.harness import Server, serving
from tests.server.test_responses import QUESTION, TOOL

AGAIN = {"role": "user", "content": "And tomorrow?"}


def create(server, items, **options):
    options = {"temperature": 0, "max_output_tokens": 6} | options
    return server.client.responses.create(model="", input=items, **options)


def cached(response):
    return response.usage.input_tokens_details.cached_tokens


def test_a_follow_up_is_the_whole_history_and_hits_on_all_of_it(real):
    options = {"tools": [TOOL], "max_output_tokens": 99}
    first = create(real, [QUESTION], tool_choice="required", **options)
    (call,) = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sleet"}
    second = create(real, [result], previous_response_id=first.id, tools=[TOOL])
    assert (cached(second), second.previous_response_id) == (first.usage.total_tokens - 1, first.id)

    third = create(real, [AGAIN], previous_response_id=second.id, tools=[TOOL])
    references = [{"type": "item_reference", "id": call.id}, result, {"id": second.output[0].id}]
    for items in ([call, result, *second.output], references):
        same = create(real, [QUESTION, *items, AGAIN], tools=[TOOL], store=False)
        assert (cached(same), same.output_text) == (third.usage.input_tokens - 1, third.output_text)


def test_retrieving_listing_and_deleting(server):
    responses = server.client.responses
    first = list(create(server, "Hi", stream=True))[-1].response
    second = create(server, [QUESTION, AGAIN], previous_response_id=first.id)
    assert responses.retrieve(first.id).to_dict() == first.to_dict()
    page = responses.input_items.list(second.id, order="asc", limit=3)
    ResponseItemList.model_validate(
        server.http.get(f"/v1/responses/{second.id}/input_items").json()
    )
    texts = ["Hi", first.output_text, QUESTION["content"], AGAIN["content"]]
    assert (page.has_more, [item.content[0].text for item in page]) == (True, texts)
    by_reference = create(server, [{"id": page.data[0].id}])
    assert by_reference.output_text == first.output_text

    responses.delete(first.id)
    for use in (
        responses.retrieve,
        responses.delete,
        responses.input_items.list,
        lambda name: create(server, "More", previous_response_id=name),
        lambda _: create(server, [{"id": first.output[0].id}]),
        lambda _: responses.retrieve(create(server, "Hi", store=False).id),
    ):
        with pytest.raises(openai.NotFoundError, match="or has expired"):
            use(first.id)
    assert create(server, "More", previous_response_id=second.id).store


def test_they_belong_to_a_key_outlast_a_restart_and_are_logged_in_full(babbler, tmp_path):
    log, folder = tmp_path / "log", tmp_path / "cache"
    flags = "--cache-dir", folder, "--request-log", log, "--share-cache-across-keys"
    with serving(babbler, *flags, "--api-key", "none", "other") as server:
        first = create(server, [QUESTION] * 5)
        with pytest.raises(openai.NotFoundError):
            create(Server(server.launched, "other"), "More", previous_response_id=first.id)
        server.launched.process.terminate()
        server.launched.process.wait()
    with serving(babbler, *flags, "--api-key", "none") as server:
        follow_up = {"input": "More", "previous_response_id": first.id}
        explained = server.http.post("/v1/cache/explain", json=follow_up).json()
        second = create(server, "More", previous_response_id=first.id)
        assert explained["cached_tokens"] == cached(second) > first.usage.input_tokens - 16
    report = json.loads(run_reprise("analyze", log, "--model", babbler, "--per-request").stdout)
    assert report["per_request"][1]["prompt_tokens"] == second.usage.input_tokens
    with serving(babbler, *flags, "--api-key", "none", "--no-store-responses") as server:
        assert not create(server, "Hi").store
        with pytest.raises(openai.NotFoundError, match="stores no responses"):
            server.client.responses.retrieve(first.id)


def saved(store, tenant="a", size=1):
    name = f"resp_{uuid.uuid4().hex}"
    text = " ".join(uuid.uuid4().hex for _ in range(size))
    output = [{"id": f"msg_{name[5:]}0", "text": text}]
    return store.save(tenant, {"id": name, "output": output}, []) and name


def has(store, name, tenant="a"):
    try:
        return bool(store.response(tenant, name))
    except HTTPException as error:
        return error.status_code != 404


@pytest.fixture(params=["memory", "disk"])
def store(request, tmp_path):
    return ResponseStore(str(tmp_path) if request.param == "disk" else None, True)


def test_a_keys_least_recently_used_go_first_and_no_other_keys(store, monkeypatch):
    monkeypatch.setattr(response_store, "TENANT_BYTES", 7000)
    others, kept, old = saved(store, "b", 100), saved(store, size=100), saved(store, size=100)
    for _ in range(3):
        assert has(store, kept)
        saved(store, size=100)
    assert (has(store, kept), has(store, old), has(store, others, "b")) == (True, False, True)
    assert not saved(store, size=1000)


def test_one_that_nobody_uses_expires(store, monkeypatch):
    used, unused, now = saved(store), saved(store), time.time()
    monkeypatch.setattr(time, "time", lambda: now + 20 * 86400)
    assert has(store, used)
    monkeypatch.setattr(time, "time", lambda: now + 31 * 86400)
    assert (has(store, used), has(store, unused)) == (True, False)


def test_references_cannot_swell_a_request_without_bound(store, monkeypatch):
    monkeypatch.setattr(response_store, "MAX_RECALLED_BYTES", 50_000)
    with pytest.raises(HTTPException, match="413"):
        store.recall("a", None, [f"msg_{saved(store, size=100)[5:]}0"] * 20)


def test_a_damaged_file_costs_its_responses_and_no_answer(tmp_path):
    store = ResponseStore(str(tmp_path), True)
    old = saved(store)
    (tmp_path / "responses-1.sqlite").write_bytes(b"Not a database. " * 999)
    assert not saved(store)
    assert (has(store, old), has(store, saved(store))) == (False, True)
