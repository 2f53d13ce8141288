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


def check_served(client, expected):
    assert traffic.list_prefixes(client) == expected["prefixes"]
    replies = traffic.send_requests(client)
    assert replies == expected["replies"]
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
    with traffic.serving(model, "--cache-dir", folder) as client:
        check_served(client, expected["disk"])


def test_its_valkey_entries_hit(model, expected, entries, store):
    store.client.mset(entries)
    with traffic.serving(model, "--cache-url", store.url) as client:
        check_served(client, expected["valkey"])


def test_the_same_requests_get_the_same_answers_and_store_the_same_bytes(
    model, expected, entries, store, tmp_path
):
    folder, log = tmp_path / "cache", tmp_path / "log"
    flags = "--cache-dir", folder, "--cache-url", store.url, "--request-log", log
    with traffic.serving(model, *flags) as client:
        assert traffic.send_requests(client) == expected["cold"]
    assert store.dump() == entries
    assert read_log(log) == read_log(RELEASE / "logs" / f"{model}.jsonl")
    written = read_payloads(folder)
    assert len(written) == len(entries)
    assert written <= read_payloads(shutil.copytree(RELEASE / "cache", tmp_path / "recorded"))


def test_its_request_log_is_analyzed_to_the_same_figures(model, expected):
    assert traffic.analyses(model) == expected["analyses"]
