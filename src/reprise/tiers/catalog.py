"""What a cache folder holds, for any model and arithmetic."""

import sqlite3
from dataclasses import dataclass

from reprise.cache.labels import SQL_IS_BLOCK, is_state, key_of, parent_of
from reprise.tiers.database import Database, shrink
from reprise.tiers.store import Space


@dataclass(frozen=True)
class Partition:
    """The entries of one space and realm."""

    space: Space
    model_name: str
    realm: str
    blocks: int


def partitions(database: Database) -> list[Partition]:
    query = f"""SELECT space, model, arithmetic, block_size, name, realm,
        count(*) FILTER (WHERE {SQL_IS_BLOCK})
        FROM entries JOIN spaces ON space = spaces.id GROUP BY space, realm"""
    found = []
    with database.transaction() as db:
        for space_id, *space, name, realm, blocks in db.execute(query):
            partition = Partition(Space(*space), name, realm, blocks)
            # The id is a digest of the space, and SQLite lets any column hold any type.
            if partition.space.id != space_id or {type(name), type(realm)} != {str}:
                raise sqlite3.DatabaseError("a partition is wrongly described")
            found.append(partition)
    return found


def block_labels(database: Database, partition: Partition) -> list[bytes]:
    """The blocks, not states, that are whole and have their ancestors, the least wanted first."""
    query = f"""SELECT key, label, depth FROM entries WHERE space = ? AND realm = ?
        AND typeof(label) = 'blob' AND typeof(depth) = 'integer' AND {SQL_IS_BLOCK}
        ORDER BY wanted"""
    with database.transaction() as db:
        rows = db.execute(query, (partition.space.id, partition.realm)).fetchall()
    intact: set[bytes] = set()
    for key, label, depth in sorted(rows, key=lambda row: row[2]):
        if key_of(label) == key and (not depth or parent_of(label) in intact):
            intact.add(key)
    return [label for key, label, _ in rows if key in intact]


def keys_with_state(database: Database, partition: Partition) -> list[bytes]:
    """The keys of the blocks that have a recurrent state after them."""
    query = f"""SELECT label FROM entries WHERE space = ? AND realm = ?
        AND typeof(label) = 'blob' AND NOT {SQL_IS_BLOCK}"""
    with database.transaction() as db:
        rows = db.execute(query, (partition.space.id, partition.realm))
        return [parent_of(label) for (label,) in rows if is_state(label)]


def drop_payloads(database: Database, partition: Partition) -> None:
    """Free a partition's room, but keep the token ids from which it can be computed again."""
    with database.transaction(write=True) as db:
        own = "FROM entries WHERE space = ? AND realm = ?"
        # An update would leave the pages half empty, and free none.
        for statement in (
            f"DELETE FROM payloads WHERE id IN (SELECT id {own})",
            f"INSERT INTO payloads SELECT id, x'' {own}",
        ):
            db.execute(statement, (partition.space.id, partition.realm))


def remove(database: Database, partition: Partition) -> None:
    with database.transaction(write=True) as db:
        owner = partition.space.id, partition.realm
        db.execute("DELETE FROM entries WHERE space = ? AND realm = ?", owner)
        shrink(db)
