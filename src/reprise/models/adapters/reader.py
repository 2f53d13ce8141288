"""From an adapter's name and path to its weights, ready for one model's slots."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import Self

from reprise.backends.base import LowRank
from reprise.config import EngineConfig
from reprise.errors import InvalidValue, ModelError
from reprise.models.adapters.peft import WEIGHTS, read_modules
from reprise.models.adapters.sites import Sites
from reprise.models.digest import file_stamp
from reprise.models.huggingface.folder import ADAPTER
from reprise.models.repository import Repository

FILES = ADAPTER, WEIGHTS
_MAX_NAME = 200
_RECENT = 16


@dataclass(frozen=True, slots=True, eq=False)
class Adapter:
    name: str
    path: str  # As it was given: a folder, or a name on Hugging Face.
    digest: str  # Of its weights. The cache knows it by this alone.
    packed: Sequence[object] = field(default=(), repr=False)

    def without_weights(self) -> Self:
        """To send to another process."""
        return replace(self, packed=())


@dataclass(frozen=True)
class AdapterReader:
    """Any thread may use it."""

    sites: Sites
    config: EngineConfig
    _recent: dict[tuple[str, str], tuple[object, Adapter]] = field(default_factory=dict)

    def recent(self, name: str, path: str, reload: bool) -> Adapter:
        """As `read`, but one of the last few is read again only if its files have changed."""
        stamps = None
        with suppress(ModelError, OSError):  # `read` says what is wrong.
            stamps = [file_stamp(self.locate(path) / file) for file in FILES]
        known, adapter = self._recent.pop((name, path), (None, None))
        if reload or not adapter or known != stamps:
            adapter = self.read(name, path)
        self._recent[name, path] = stamps, adapter
        for old in list(self._recent)[: -max(_RECENT, self.config.max_loras)]:
            self._recent.pop(old, None)
        return adapter

    def read(self, name: str, path: str) -> Adapter:
        # Metrics list the names with commas between them.
        if not (0 < len(name) <= _MAX_NAME and name.isprintable() and "," not in name):
            raise InvalidValue(
                f"An adapter's name must have 1 to {_MAX_NAME} printable characters, and no comma.",
                "lora_name",
            )
        try:
            modules = read_modules(self.locate(path), self.sites.shapes, self.config.max_lora_rank)
        except (InvalidValue, ModelError) as error:
            raise InvalidValue(f"Cannot use the adapter {name}: {error}", "lora_path") from error
        return Adapter(name, path, _digest(modules), self.sites.pack(modules))

    def locate(self, path: str) -> Path:
        """Its folder on this machine."""
        folder = path if "\0" in path else os.path.expanduser(path)
        if os.path.isdir(folder):
            return Path(folder)
        if os.path.lexists(folder) or path.count("/") != 1 or path.startswith((".", "/", "~")):
            raise ModelError(f"{path!r:.200} is not a folder. Give the one that holds {ADAPTER}.")
        repository = Repository(path, None, self.config.download_dir)
        cached = repository.cached()
        if cached.sizes.keys() >= {*FILES}:
            return cached.folder
        repository.fetch_into(fetched := repository.fetch(ADAPTER).parent, [WEIGHTS])
        return fetched


def _digest(modules: Mapping[str, LowRank]) -> str:
    digest = sha256()
    for name in sorted(modules):
        digest.update(f"{name} {len(modules[name].down)}\n".encode())
        for matrix in modules[name]:
            digest.update(matrix.data)
    return digest.hexdigest()
