"""The results that are kept, so that a text which comes again is not computed again."""

import logging
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_digest

from reprise.backends.base import Floats
from reprise.tiers.database import Database, MemoryDatabase, shrink
from reprise.tiers.store import StoreError

log = logging.getLogger(__name__)
FORMAT = 1
_ROW_BYTES = 200  # What SQLite takes for a row and its indexes, besides the result.
_KEYS_AT_ONCE = 500
# `sealed` is a checksum of the key and the result, and then the result in float32.
_TABLES = f"""
CREATE TABLE IF NOT EXISTS results (key BLOB UNIQUE, realm TEXT, used REAL, sealed BLOB);
CREATE INDEX IF NOT EXISTS eviction ON results (realm, used);
CREATE TABLE IF NOT EXISTS realms (realm TEXT PRIMARY KEY, bytes INTEGER) WITHOUT ROWID;
CREATE TRIGGER IF NOT EXISTS charge AFTER INSERT ON results BEGIN
    INSERT INTO realms VALUES (new.realm, length(new.sealed) + {_ROW_BYTES})
    ON CONFLICT (realm) DO UPDATE SET bytes = bytes + excluded.bytes;
END;
CREATE TRIGGER IF NOT EXISTS refund AFTER DELETE ON results BEGIN
    UPDATE realms SET bytes = bytes - length(old.sealed) - {_ROW_BYTES} WHERE realm = old.realm;
END;
"""


class ResultStore:
    """Each realm keeps its most recently used `capacity` bytes. A failure is only a miss.

    Any thread may use it, but not the event loop's.
    """

    def __init__(self, folder: str | None, capacity: int) -> None:
        self.errors = 0
        self._capacity = capacity
        self._database: Database | MemoryDatabase = MemoryDatabase(_TABLES)
        if folder:
            self._database = Database(Path(folder).expanduser(), "vectors", _TABLES, FORMAT)

    def find(self, keys: Sequence[bytes]) -> dict[bytes, Floats]:
        found: dict[bytes, Floats] = {}
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            some = keys[start : start + _KEYS_AT_ONCE]
            among = f"key IN ({','.join('?' * len(some))})"
            with self._tolerating(), self._database.transaction(write=True) as db:
                rows = db.execute(f"SELECT key, sealed FROM results WHERE {among}", some).fetchall()
                for key, sealed in rows:
                    if (row := _opened(key, sealed)) is not None:
                        found[key] = row
                    else:
                        self.errors += 1
                        db.execute("DELETE FROM results WHERE key = ?", (key,))
                db.execute(f"UPDATE results SET used = ? WHERE {among}", (time.time(), *some))
        return found

    def save(self, realm: str, results: Mapping[bytes, Floats]) -> None:
        rows = [(key, realm, time.time(), _sealed(key, own)) for key, own in results.items()]
        with self._tolerating(), self._database.transaction(write=True) as db:
            db.executemany("INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?)", rows)
            while self._is_over(db, realm):
                oldest = "SELECT rowid FROM results WHERE realm = ? ORDER BY used LIMIT 1"
                if not db.execute(
                    f"DELETE FROM results WHERE rowid = ({oldest})", (realm,)
                ).rowcount:
                    db.execute("DELETE FROM realms WHERE realm = ?", (realm,))  # It was damaged.

    def forget(self, realm: str) -> bool:
        """False if that has failed."""
        with self._tolerating(), self._database.transaction(write=True) as db:
            db.execute("DELETE FROM results WHERE realm = ?", (realm,))
            shrink(db)
            return True
        return False

    def _is_over(self, db: sqlite3.Connection, realm: str) -> bool:
        query = "SELECT 1 FROM realms WHERE realm = ? AND bytes > ?"
        return bool(db.execute(query, (realm, self._capacity)).fetchone())

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            self.errors += 1
            if self.errors.bit_count() == 1:  # Ever more rarely.
                log.warning("Stored vectors cannot be used, so they are computed again: %s", error)


def _sealed(key: bytes, row: Floats) -> bytes:
    return xxh3_64_digest(key + row.tobytes()) + row.tobytes()


def _opened(key: bytes, sealed: object) -> Floats | None:
    if not isinstance(sealed, bytes) or sealed[:8] != xxh3_64_digest(key + sealed[8:]):
        return None
    return np.frombuffer(sealed, np.float32, offset=8)
