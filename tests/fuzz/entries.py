"""Whatever a store holds, what is read from it is what was written, nothing, or a StoreError."""

import sqlite3
import tempfile
import time
from contextlib import closing, nullcontext, suppress
from datetime import datetime
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from reprise.cache.chain import Chain
from reprise.cache.labels import Namespace
from reprise.cache.pins import Pin
from reprise.tiers import catalog
from reprise.tiers.disk import DiskStore
from reprise.tiers.store import Entry, Space, StoreError, state_of
from reprise.tiers.valkey import ValkeyStore
from tests.fuzz.choices import Choices

SPACE, REALM, KV = Space("model", "cpu", 2), "realm", b"keys and values"
CHAIN = Chain(Namespace("tenant").root, range(6), 2)
PIN = Pin("tenant", REALM, CHAIN, time.time() + 86400, explicit=True)
NAMED = [*zip(CHAIN.keys(3), CHAIN.labels(3), strict=True), state_of(CHAIN.key(3))]
ENTRIES = [Entry(n, key, label, SPACE.encode(label, KV)) for n, (key, label) in enumerate(NAMED)]
KEYS = [entry.key for entry in ENTRIES]
COLUMNS = {
    "spaces": "id model arithmetic block_size name",
    "entries": "space key realm depth label wanted",
    "payloads": "id sealed",
    "pins": "model tenant digest realm label expires explicit",
}
VALUES = ["NULL", "0", "-1", "1.5", "1e18", "9e999", "''", "'a'", "x''", "CAST(x'ff' AS TEXT)"]
VALUES += ["CAST(@ AS TEXT)", "CAST(@ AS BLOB)", "substr(@, 2)", "@ + 1", "zeroblob(length(@))"]
BYTES = [bytes([byte]) for byte in range(256)]


def check(data):
    choices = Choices(data)
    choices.pick([on_disk, in_valkey])(choices)


@cache
def sound_file():
    with tempfile.TemporaryDirectory() as folder:
        store = DiskStore(Path(folder), None, SPACE, "name")
        store.write(REALM, KEYS, ENTRIES)
        store.pin(PIN)
        return store.database.path.read_bytes()


def on_disk(choices):
    with tempfile.TemporaryDirectory() as folder:
        store = DiskStore(Path(folder), None, SPACE, "name")
        store.database.path.write_bytes(sound_file())
        choices.pick([damage_rows, damage_rows, damage_pages])(store.database.path, choices)
        for _ in range(3):
            with suppress(StoreError):
                choices.pick(USES)(store)


def damage_rows(path, choices):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("PRAGMA synchronous = OFF")
        for _ in range(1 + choices.below(3)):
            table = choices.pick(list(COLUMNS))
            column = choices.pick(COLUMNS[table].split())
            value = choices.pick(VALUES).replace("@", column)
            rows = choices.pick(["", "WHERE id = 2"]) if table in ("entries", "payloads") else ""
            with suppress(sqlite3.IntegrityError):
                db.execute(f"UPDATE {table} SET {column} = {value} {rows}")


def damage_pages(path, choices):
    content = bytearray(path.read_bytes())
    page = int.from_bytes(content[16:18])
    for _ in range(1 + choices.below(4)):
        # A page has its header at its start, and its rows at its end.
        content[page * choices.below(len(content) // page) + choices.below(768) - 640] ^= (
            choices.below(256)
        )
    path.write_bytes(content)


def read(store):
    assert store.find(REALM, KEYS) <= set(KEYS)
    for entry, sealed in zip(ENTRIES, store.read(REALM, KEYS), strict=True):
        assert SPACE.decode(entry.label, sealed) in (None, KV)


def list_partitions(store):
    for partition in catalog.partitions(store.database):
        assert partition.space == SPACE
        assert type(partition.model_name) is type(partition.realm) is str
        labels = set(catalog.block_labels(store.database, partition))
        assert labels <= set(CHAIN.labels(3))


def list_pins(store):
    for pin in store.pins():
        assert pin.labels == PIN.labels
        assert type(pin.tenant) is type(pin.realm) is str
        datetime.fromtimestamp(pin.expires)


def change(store):
    store.write(REALM, KEYS, ENTRIES)
    store.pin(PIN)
    store.unpin(PIN, 1, 0)
    store.delete(REALM, KEYS[2:])


USES = [list_partitions, list_pins, read, change]


def in_valkey(choices):
    """A dictionary stands in for the server."""
    store, replies = ValkeyStore("valkey://127.0.0.1:1", SPACE), []
    values = {
        name.encode(): choices.spliced(choices.pick([entry, *ENTRIES]).payload, BYTES)
        for name, entry in zip(store._names(REALM, KEYS), ENTRIES, strict=True)
    }
    batch = SimpleNamespace(
        exists=lambda name: replies.append(name.encode() in values),
        getrange=lambda name, start, last: replies.append(values[name][start : last + 1]),
        execute=lambda: [replies.pop(0) for _ in list(replies)],
    )
    store._client = SimpleNamespace(
        pipeline=lambda **_: nullcontext(batch),
        scan_iter=lambda *_: values,
        mget=lambda names: [values[name.encode()] for name in names],
    )
    read(store)
    assert set(store.labels(REALM)) <= set(CHAIN.labels(3))
