"""`reprise cache`"""

import json
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

from reprise.cli.serve import EngineFlags
from reprise.errors import InvalidValue
from reprise.files import read_prefixes
from reprise.tiers.catalog import partitions
from reprise.tiers.database import Database, create_private

cache = App(name="cache", help="Warm, pin, list and drop cached prefixes.")
Json = Annotated[bool, Parameter(name="--json", negative="")]
_FILE_HELP = "A system prompt as text or, if named .json or .jsonl, bodies with messages and tools."
PrefixFile = Annotated[Path, Parameter(help=_FILE_HELP)]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Server:
    url: str = "http://127.0.0.1:8000"
    """The running server's address."""
    api_key: Annotated[str | None, Parameter(env_var="VLLM_API_KEY")] = None
    """The key whose cache it is."""

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        from reprise.connection import Connection

        answer = Connection(self.url, self.api_key).json(path, body)
        if answer.get("success") is False:
            raise InvalidValue("It is not done: a request is running, or a tier has failed.")
        return answer


_LOCAL = Server()


@cache.command
def warm(file: PrefixFile, *, server: Server = _LOCAL) -> None:
    """Compute prefixes ahead of their use."""
    for body in read_prefixes(file):
        _show(server.call("/v1/cache/warm", body))


@cache.command
def pin(file: PrefixFile, *, ttl: str | None = None, server: Server = _LOCAL) -> None:
    """Compute prefixes, and keep them for a time.

    Args:
        ttl: How long, such as 30m, 12h or 7d. By default, an hour.
    """
    for body in read_prefixes(file):
        _show(server.call("/v1/cache/pin", body | {"ttl": ttl} if ttl else body))


@cache.command
def unpin(*ids: str, server: Server = _LOCAL) -> None:
    """Let pinned prefixes be evicted again.

    Args:
        ids: The prefixes, as `reprise cache ls` names them.
    """
    if not ids:
        raise InvalidValue("Give the ids to unpin. `reprise cache ls` shows them.")
    for id_ in ids:
        server.call("/v1/cache/unpin", {"id": id_})


@cache.command
def ls(*, cache_dir: Path | None = None, as_json: Json = False, server: Server = _LOCAL) -> None:
    """List what a server has cached.

    Args:
        cache_dir: Sum up this folder instead, for all models and keys. It needs no server.
        as_json: Print JSON.
    """
    listing = _summary(cache_dir) if cache_dir else server.call("/v1/cache")
    if as_json:
        print(json.dumps(listing, indent=2))
    elif cache_dir:
        for row in listing["stored"]:
            line = "{tokens:>10,} tokens  {model!r} in {arithmetic}, blocks of {block_size}"
            print(line.format(**row))
    else:
        for prefix in listing["prefixes"]:
            _show(prefix)
        print("{pinned_tokens:,} tokens are pinned, of a quota of {pin_quota:,}.".format(**listing))


@cache.command
def clear(*ids: str, cache_dir: Path | None = None, server: Server = _LOCAL) -> None:
    """Drop these prefixes, or all, from every tier of a server.

    Args:
        ids: The prefixes, as `reprise cache ls` names them. Without any, all are dropped.
        cache_dir: Empty this folder instead, for all models and keys. It needs no server.
    """
    if cache_dir and ids:
        raise InvalidValue("Single prefixes are dropped through a server. Leave out --cache-dir.")
    if cache_dir:
        _empty(cache_dir.expanduser())
    elif not ids:
        server.call("/reset_prefix_cache?reset_running_requests=true", {})
    for id_ in ids:
        server.call("/v1/cache/drop", {"id": id_})


@cache.command
def migrate(model: str, *, engine: EngineFlags = None) -> None:
    """Make a --cache-dir usable after an upgrade, or on another processor.

    It recomputes the prefixes that the model stored in another arithmetic, and keeps their pins.

    Args:
        model: A Hugging Face name or a folder. Give the server's engine flags too.
    """
    from tqdm import tqdm

    from reprise.engine import loader, migration

    if not engine or not engine.cache_dir:
        raise InvalidValue("Give the folder to migrate, with --cache-dir.")
    _database(Path(engine.cache_dir))
    tokens = migration.migrate(*loader.load(model, engine), lambda xs: tqdm(xs, disable=None))
    print(f"Recomputed {tokens:,} tokens.")


def _show(prefix: dict[str, Any]) -> None:
    notes = list(prefix.get("tiers", ()))
    if until := prefix["pinned_until"]:
        notes.append(f"pinned until {datetime.fromtimestamp(until):%Y-%m-%d %H:%M}")
    if other := prefix.get("other_arithmetic"):
        notes.append(f"never served, being {other}")
    print(f"{prefix['id'] or '':16} {prefix['tokens']:>9,} tokens  {', '.join(notes)}".rstrip())


def _empty(folder: Path) -> None:
    """Responses and vectors go too. Deleting files needs no room, so this works on a full disk."""
    kinds = "blocks", "responses", "vectors"
    if not (files := [path for kind in kinds for path in folder.glob(f"{kind}-*.sqlite*")]):
        raise _no_cache(folder)
    try:
        for path in files:
            path.unlink(missing_ok=True)
        create_private(Database(folder).path)
    except OSError as error:
        raise InvalidValue(f"Cannot delete {error.filename}: {error.strerror}.") from error


def _database(folder: Path) -> Database:
    if not (database := Database(folder.expanduser(), repairs=False)).path.exists():
        raise _no_cache(folder)
    return database


def _summary(folder: Path) -> dict[str, Any]:
    return {
        "stored": [
            {
                "model": partition.model_name,
                "arithmetic": partition.space.arithmetic,
                "block_size": partition.space.block_size,
                "tokens": partition.blocks * partition.space.block_size,
            }
            for partition in partitions(_database(folder))
        ]
    }


def _no_cache(folder: Path) -> InvalidValue:
    return InvalidValue(f"{folder} holds no cache. Give the server's --cache-dir.")
