"""An SQLite file in a cache folder: its tables, its size, and what damage does to it."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from reprise.tiers.store import FORMAT, StoreDamaged, StoreError, StoreFull

_PAGE_BYTES = 16384
_BUSY_SECONDS = 2
# Errors that do not mean that the file is damaged.
_NOT_DAMAGE = {
    getattr(sqlite3, f"SQLITE_{name}")
    for name in ("BUSY", "CANTOPEN", "IOERR", "LOCKED", "NOMEM", "PERM", "READONLY")
}
_SETTINGS = """
-- A killed process loses nothing without syncs. A power cut may cost the cache.
PRAGMA synchronous = OFF;
PRAGMA secure_delete = FAST;
PRAGMA cell_size_check = ON;
"""
_BLOCK_TABLES = """
CREATE TABLE IF NOT EXISTS spaces (
    id TEXT PRIMARY KEY, model TEXT, arithmetic TEXT, block_size INTEGER, name TEXT
) WITHOUT ROWID;
-- `wanted` is when an entry was last used or, if that is later, when its pin expires. A parent is
-- wanted no earlier than its children, so chains are evicted tail first.
CREATE TABLE IF NOT EXISTS entries (
    id INTEGER PRIMARY KEY, space TEXT, key BLOB, realm TEXT, depth INTEGER, label BLOB,
    wanted REAL, UNIQUE (space, key)
);
CREATE INDEX IF NOT EXISTS eviction ON entries (wanted, depth DESC);
-- Apart from the entries, so that marking one as used does not rewrite its megabyte.
CREATE TABLE IF NOT EXISTS payloads (id INTEGER PRIMARY KEY, sealed BLOB);
CREATE TRIGGER IF NOT EXISTS bury AFTER DELETE ON entries BEGIN
    DELETE FROM payloads WHERE id = old.id;
END;
CREATE TABLE IF NOT EXISTS pins (
    model TEXT, tenant TEXT, digest BLOB, realm TEXT, label BLOB, expires REAL, explicit INTEGER,
    PRIMARY KEY (model, tenant, digest)
);
"""


class Database:
    """Each use opens the file anew, so threads and processes can share it, and even replace it."""

    def __init__(
        self,
        folder: Path,
        name: str = "blocks",
        tables: str = _BLOCK_TABLES,
        version: int = FORMAT,
        *,
        repairs: bool = True,
    ) -> None:
        self.path = folder / f"{name}-{version}.sqlite"
        self._repairs = repairs
        self._schema = f"""PRAGMA page_size = {_PAGE_BYTES}; PRAGMA auto_vacuum = INCREMENTAL;
            BEGIN IMMEDIATE; {tables} PRAGMA user_version = {version}; COMMIT;"""

    @contextmanager
    def transaction(
        self, *, write: bool = False, journal: bool = True
    ) -> Iterator[sqlite3.Connection]:
        """Without a journal it needs no room on the disk, but a crash may cost the file."""
        try:
            if not self.path.exists():
                create_private(self.path)
            with closing(sqlite3.connect(self.path, _BUSY_SECONDS, isolation_level=None)) as db:
                db.executescript(_SETTINGS + ("" if journal else "PRAGMA journal_mode = OFF;"))
                if not number(db, "PRAGMA user_version"):
                    db.executescript(self._schema)
                db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield db
                db.commit()
        except OSError as error:
            raise StoreError(f"{error.filename}: {error.strerror}") from error
        except (sqlite3.Error, UnicodeError, TypeError) as error:
            if (code := getattr(error, "sqlite_errorcode", 0) & 0xFF) == sqlite3.SQLITE_FULL:
                raise StoreFull(f"{self.path}: {error}") from error
            if code in _NOT_DAMAGE or not self._repairs:
                raise StoreError(f"{self.path}: {error}") from error
            with suppress(OSError):
                self.path.unlink()
            raise StoreDamaged(f"{self.path} was damaged ({error}), and starts anew") from error


class MemoryDatabase:
    """Stands in for a `Database` where there is no folder."""

    def __init__(self, tables: str) -> None:
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self._db.executescript(f"PRAGMA page_size = {_PAGE_BYTES}; {tables}")
        self._lock = threading.Lock()

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[sqlite3.Connection]:
        with self._lock, self._db:
            yield self._db


def create_private(path: Path) -> None:
    """Keys and values reveal prompts. SQLite gives its journal the file's own permissions."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))


def number(db: sqlite3.Connection, query: str, *values: object) -> int:
    return int(db.execute(query, values).fetchone()[0])


def used_bytes(db: sqlite3.Connection) -> int:
    return (number(db, "PRAGMA page_count") - number(db, "PRAGMA freelist_count")) * _PAGE_BYTES


def shrink(db: sqlite3.Connection) -> None:
    """Commit, and give the file's free pages back to the system."""
    db.executescript("PRAGMA incremental_vacuum;")
