"""Naming a model by its content, so that no other can use what it has stored."""

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

# These say where a config has been, and not what it means.
_INCIDENTAL = ("_name_or_path", "transformers_version")
# A file that changed as recently as this may change again without its times showing it.
_SETTLED_NS = 50_000_000


def model_digest(config: dict[str, Any], files: list[Path], notes: Path) -> str:
    """Part of the stored format. Digests of unchanged files are remembered under `notes`."""
    options = {name: value for name, value in config.items() if name not in _INCIDENTAL}
    digests = [_digest(path.resolve(), notes) for path in files]
    return hashlib.sha256(json.dumps([options, digests], sort_keys=True).encode()).hexdigest()[:32]


def file_stamp(path: Path) -> str:
    """What changes whenever the file does."""
    status = path.stat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _digest(path: Path, notes: Path) -> str:
    note = notes / f"weights-{xxhash.xxh3_64_hexdigest(os.fsencode(path))}"
    stamp = file_stamp(path)
    with suppress(OSError, ValueError):
        digest, check = note.read_text().split()
        if check == xxhash.xxh3_64_hexdigest(f"{stamp} {digest}".encode()):
            return digest
    settled = time.time_ns() - path.stat().st_ctime_ns > _SETTLED_NS
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    with suppress(OSError):
        if settled:
            notes.mkdir(0o700, parents=True, exist_ok=True)
            note.touch(0o600)
            note.write_text(f"{digest} {xxhash.xxh3_64_hexdigest(f'{stamp} {digest}'.encode())}")
    return digest
