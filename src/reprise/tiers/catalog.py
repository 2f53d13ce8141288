"""What a cache folder holds, for any model and arithmetic."""

import sqlite3
from dataclasses import dataclass

from reprise.cache.labels import SQL_IS_BLOCK, is_state, key_of, parent_of
from reprise.tiers.database import Database, shrink
from reprise.tiers.store import Space


@dataclass(frozen=True)
class Shelf:
    """The entries of one space and realm."""

    space: Space
    model_name: str
    realm: str
    blocks: int


def shelves(database: Database) -> list[Shelf]:
    query = f"""SELECT space, model, arithmetic, block_size, name, realm,
        count(*) FILTER (WHERE {SQL_IS_BLOCK})
        FROM entries JOIN spaces ON space = spaces.id GROUP BY space, realm"""
    found = []
    with database.transaction() as db:
        for space_id, *space, name, realm, blocks in db.execute(query):
            shelf = Shelf(Space(*space), name, realm, blocks)
            # The id is a digest of the space, and SQLite lets any column hold any type.
            if shelf.space.id != space_id or {type(name), type(realm)} != {str}:
                raise sqlite3.DatabaseError("a shelf is wrongly described")
            found.append(shelf)
    return found


def labels_on(database: Database, shelf: Shelf) -> list[bytes]:
    """The blocks, not states, that are whole and have their ancestors, the least wanted first."""
    query = f"""SELECT key, label, depth FROM entries WHERE space = ? AND realm = ?
        AND typeof(label) = 'blob' AND typeof(depth) = 'integer' AND {SQL_IS_BLOCK}
        ORDER BY wanted"""
    with database.transaction() as db:
        rows = db.execute(query, (shelf.space.id, shelf.realm)).fetchall()
    sound: set[bytes] = set()
    for key, label, depth in sorted(rows, key=lambda row: row[2]):
        if key_of(label) == key and (not depth or parent_of(label) in sound):
            sound.add(key)
    return [label for key, label, _ in rows if key in sound]


def resumable_on(database: Database, shelf: Shelf) -> set[bytes]:
    """The keys of the blocks that have a recurrent state after them."""
    query = f"""SELECT label FROM entries WHERE space = ? AND realm = ?
        AND typeof(label) = 'blob' AND NOT {SQL_IS_BLOCK}"""
    with database.transaction() as db:
        rows = db.execute(query, (shelf.space.id, shelf.realm))
        return {parent_of(label) for (label,) in rows if is_state(label)}


def hollow(database: Database, shelf: Shelf) -> None:
    """Free a shelf's room, but keep the token ids from which it can be computed again."""
    with database.transaction(write=True) as db:
        own = "FROM entries WHERE space = ? AND realm = ?"
        # An update would leave the pages half empty, and free none.
        for statement in (
            f"DELETE FROM payloads WHERE id IN (SELECT id {own})",
            f"INSERT INTO payloads SELECT id, x'' {own}",
        ):
            db.execute(statement, (shelf.space.id, shelf.realm))


def remove(database: Database, shelf: Shelf | None = None) -> None:
    """Delete one shelf's entries, or everything."""
    with database.transaction(write=True) as db:
        if shelf:
            owner = shelf.space.id, shelf.realm
            db.execute("DELETE FROM entries WHERE space = ? AND realm = ?", owner)
        else:
            for table in ("entries", "pins", "spaces"):
                db.execute(f"DELETE FROM {table}")
        shrink(db)
