"""What the recorded release stored is still read, and is still what gets written."""

import json
import shutil
import sqlite3
import time
from contextlib import closing

import msgspec
import pytest

from tests.compatibility import traffic
from tests.compatibility.traffic import RELEASE, without

pytestmark = pytest.mark.parametrize("model", traffic.MODELS)


@pytest.fixture
def expected(model):
    return json.loads((RELEASE / "expected" / f"{model}.json").read_text())


@pytest.fixture
def entries(model):
    return msgspec.msgpack.decode((RELEASE / "valkey" / f"{model}.msgpack").read_bytes())


def serving(model, *flags):
    return traffic.serving(model, "--no-store-responses", *flags)  # As the release did.


def released_fields(value, recorded):
    """A later release may add fields. Each one that was recorded must stay, with its value."""
    if isinstance(value, dict) and isinstance(recorded, dict):
        return {name: released_fields(value[name], own) for name, own in recorded.items()}
    if isinstance(value, list) and isinstance(recorded, list):
        return [released_fields(*pair) for pair in zip(value, recorded, strict=True)]
    return value


def check_served(client, expected):
    assert traffic.list_prefixes(client) == expected["prefixes"]
    replies = traffic.send_requests(client)
    assert released_fields(replies, expected["replies"]) == expected["replies"]
    assert all(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies[:5])


def read_log(path):
    return without([json.loads(line) for line in path.read_text().splitlines()], "time", "run")


def read_payloads(folder):
    with closing(sqlite3.connect(f"file:{folder}/blocks-1.sqlite?mode=ro", uri=True)) as database:
        return set(database.execute("SELECT label, sealed FROM entries JOIN payloads USING (id)"))


def test_its_cache_folder_hits_and_keeps_its_pins(model, expected, tmp_path):
    folder = shutil.copytree(RELEASE / "cache", tmp_path / "cache")
    with closing(sqlite3.connect(folder / "blocks-1.sqlite")) as database, database:
        database.execute("UPDATE pins SET expires = ?", [time.time() + 3600])  # They have run out.
    with serving(model, "--cache-dir", folder) as client:
        check_served(client, expected["disk"])


def test_its_valkey_entries_hit(model, expected, entries, store):
    store.client.mset(entries)
    with serving(model, "--cache-url", store.url) as client:
        check_served(client, expected["valkey"])


def test_the_same_requests_get_the_same_answers_and_store_the_same_bytes(
    model, expected, entries, store, tmp_path
):
    folder, log = tmp_path / "cache", tmp_path / "log"
    flags = "--cache-dir", folder, "--cache-url", store.url, "--request-log", log
    with serving(model, *flags) as client:
        assert released_fields(traffic.send_requests(client), expected["cold"]) == expected["cold"]
    assert store.dump() == entries
    assert read_log(log) == read_log(RELEASE / "logs" / f"{model}.jsonl")
    written = read_payloads(folder)
    assert len(written) == len(entries)
    assert written <= read_payloads(shutil.copytree(RELEASE / "cache", tmp_path / "recorded"))


def test_its_request_log_is_analyzed_to_the_same_figures(model, expected):
    assert released_fields(traffic.analyses(model), expected["analyses"]) == expected["analyses"]
