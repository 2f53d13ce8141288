"""Responses that are kept, so that a later request can refer to them.

Each row holds a response with its whole input, so losing one never breaks another.
"""

import json
import logging
import re
import sqlite3
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastapi import HTTPException

from reprise.server.http.json_io import to_json
from reprise.tiers.database import Database, MemoryDatabase, number, shrink
from reprise.tiers.store import StoreError

log = logging.getLogger(__name__)
Object = dict[str, Any]

FORMAT = 1
TENANT_BYTES = 128 << 20  # Compressed. Beyond this, the least recently used go.
UNUSED_DAYS = 30
MAX_RECALLED_BYTES = 64 << 20  # Of JSON, for one request.
_TABLES = """
CREATE TABLE IF NOT EXISTS responses (
    tenant TEXT, id TEXT, used REAL, size INTEGER, UNIQUE (tenant, id)
);
CREATE INDEX IF NOT EXISTS expiry ON responses (used);
CREATE INDEX IF NOT EXISTS eviction ON responses (tenant, used, size);
-- Apart, so that marking a response as used does not rewrite it. Both are JSON, under zlib.
CREATE TABLE IF NOT EXISTS bodies (
    tenant TEXT, id TEXT, response BLOB, input BLOB, UNIQUE (tenant, id)
);
CREATE TRIGGER IF NOT EXISTS bury AFTER DELETE ON responses BEGIN
    DELETE FROM bodies WHERE tenant = old.tenant AND id = old.id;
END;
"""
_ITEM_ID = re.compile(r"(?P<kind>[a-z]+)_(?P<response>[0-9a-f]{32})\d+")


class ResponseStore:
    """Each tenant has its own. Any thread may use it, but not the event loop's."""

    def __init__(self, folder: str | None, is_on: bool) -> None:
        self.is_on = is_on
        self._database: Database | MemoryDatabase = MemoryDatabase(_TABLES)
        if folder and is_on:
            self._database = Database(Path(folder).expanduser(), "responses", _TABLES, FORMAT)

    def save(self, tenant: str, response: Object, items: Sequence[Object]) -> bool:
        """A failure costs only the follow-ups, so it is logged and not raised."""
        key, now = (tenant, response["id"]), time.time()
        named = [{"id": f"in_{key[1][-32:]}{n}"} | item for n, item in enumerate(items)]
        packed = [zlib.compress(to_json(part).encode(), 1) for part in (response, named)]
        if (size := sum(map(len, packed))) > TENANT_BYTES:
            return False
        try:
            with self._transaction() as db:
                held = number(db, "SELECT total(size) FROM responses WHERE tenant = ?", tenant)
                oldest = "SELECT id, size FROM responses WHERE tenant = ? ORDER BY used LIMIT 1"
                while held + size > TENANT_BYTES:
                    evicted, freed = db.execute(oldest, (tenant,)).fetchone()
                    db.execute(
                        "DELETE FROM responses WHERE tenant = ? AND id = ?", (tenant, evicted)
                    )
                    held -= freed
                db.execute("INSERT INTO responses VALUES (?, ?, ?, ?)", (*key, now, size))
                db.execute("INSERT INTO bodies VALUES (?, ?, ?, ?)", (*key, *packed))
        except HTTPException:
            return False
        return True

    def response(self, tenant: str, response_id: str) -> Object:
        with self._transaction() as db:
            return dict(self._read(db, tenant, response_id, "response"))

    def input_items(self, tenant: str, response_id: str) -> list[Object]:
        with self._transaction() as db:
            return list(self._read(db, tenant, response_id, "input"))

    def delete(self, tenant: str, response_id: str) -> None:
        with self._transaction() as db:
            key = tenant, response_id
            if not db.execute("DELETE FROM responses WHERE tenant = ? AND id = ?", key).rowcount:
                raise self._not_found(response_id)
            shrink(db)

    def recall(
        self, tenant: str, previous: str | None, item_ids: Sequence[str]
    ) -> tuple[list[Object], dict[str, Object]]:
        """The input and output of the previous response, and some items by their ids."""
        history: list[Object] = []
        items: dict[str, Object] = {}
        with self._transaction() as db:
            if previous:
                history += self._read(db, tenant, previous, "input")
                history += self._read(db, tenant, previous, "response")["output"]
            size = len(to_json(history))
            for item_id in item_ids:
                if item_id not in items:
                    items |= {item["id"]: item for item in self._items_beside(db, tenant, item_id)}
                if item_id not in items:
                    raise self._not_found(item_id)
                if (size := size + len(to_json(items[item_id]))) > MAX_RECALLED_BYTES:
                    break
        if size > MAX_RECALLED_BYTES:
            most = MAX_RECALLED_BYTES >> 20
            raise HTTPException(413, f"The request refers to over {most} MiB. Start a new history.")
        return history, items

    def _items_beside(self, db: sqlite3.Connection, tenant: str, item_id: str) -> Any:
        """An item's id holds its response's."""
        if not (found := _ITEM_ID.fullmatch(item_id)):
            return []
        column = "input" if found["kind"] == "in" else "response"
        stored = self._read(db, tenant, f"resp_{found['response']}", column, item_id)
        return stored if column == "input" else stored["output"]

    def _read(
        self, db: sqlite3.Connection, tenant: str, response_id: str, column: str, asked: str = ""
    ) -> Any:
        key, where = (
            (tenant, response_id.encode(errors="replace").decode()),
            "tenant = ? AND id = ?",
        )
        row = db.execute(f"SELECT {column} FROM bodies WHERE {where}", key).fetchone()
        if row:
            db.execute(f"UPDATE responses SET used = ? WHERE {where}", (time.time(), *key))
            try:
                return json.loads(zlib.decompress(row[0]))
            except zlib.error:
                log.warning("A stored response is damaged.")
        raise self._not_found(asked or response_id)

    def _not_found(self, name: str) -> HTTPException:
        cause = "It was never stored for this key, or was deleted, or has expired"
        cause = cause if self.is_on else "This server stores no responses"
        return HTTPException(404, f"{name:.80} was not found. {cause}. Send the history in full.")

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._database.transaction(write=True) as db:
                expired = time.time() - UNUSED_DAYS * 86400
                db.execute("DELETE FROM responses WHERE used < ?", (expired,))
                yield db
        except StoreError as error:
            log.warning("Stored responses cannot be used: %s", error)
            raise HTTPException(503, "Stored responses cannot be read just now.") from error
