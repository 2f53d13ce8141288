"""An engine's tiers together, the nearest first."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import TypeVar

from reprise.cache.chain import Chain
from reprise.cache.pins import Pin
from reprise.config import EngineConfig
from reprise.tiers.catalog import Shelf, labels_on, resumable_on, shelves
from reprise.tiers.disk import DiskStore
from reprise.tiers.host import HostTier
from reprise.tiers.shared import ValkeyStore
from reprise.tiers.store import Space, StoreError, state_of
from reprise.tiers.stored import StoredTier
from reprise.tiers.tier import Tier

log = logging.getLogger(__name__)
_T = TypeVar("_T")


@dataclass(frozen=True)
class Found:
    """What the tiers held of a prompt when it arrived."""

    time: float = 0
    keys: dict[Tier, set[bytes]] = field(default_factory=dict)
    blocks: int = 0  # Up to the last one that any tier had, and that the model can resume after.
    unbroken_blocks: int = 0  # Those that they had with no gap, whether or not it can.


class Tiers:
    def __init__(
        self,
        config: EngineConfig,
        space: Space,
        model_name: str,
        backlog_bytes: int,
        host: HostTier | None,
        has_states: bool,
    ) -> None:
        self.space = space
        self.has_states = has_states
        self.host = host
        self.disk: DiskStore | None = None
        self.disk_tier: StoredTier | None = None
        self._shared: ValkeyStore | None = None
        self.stored: list[StoredTier] = []
        if config.cache_dir:
            folder = Path(config.cache_dir).expanduser()
            self.disk = DiskStore(folder, config.cache_dir_bytes, space, model_name)
            self.disk_tier = StoredTier(self.disk, space, backlog_bytes)
            self.disk_tier.attempt("write", self.disk.fit, None)
            self.stored.append(self.disk_tier)
        if config.cache_url:
            self._shared = ValkeyStore(config.cache_url, space)
            self.stored.append(StoredTier(self._shared, space, backlog_bytes))

    def __iter__(self) -> Iterator[Tier]:
        if self.host:
            yield self.host
        yield from self.stored

    def find(self, realm: str, chain: Chain) -> Found:
        """Waits for the stores, so it is not for the engine's thread."""
        now, keys = time.monotonic(), chain.keys(len(chain.tokens) // chain.block_size)
        # A state is of use only with every block before it, and a token after.
        usable = keys[: (len(chain.tokens) - 1) // chain.block_size] if self.has_states else []
        states = [state_of(key)[0] for key in usable]
        held = {tier: tier.find(realm, keys + states) for tier in self}
        anywhere: set[bytes] = set().union(*held.values())
        unbroken = len(list(takewhile(anywhere.__contains__, keys)))
        ends = states[:unbroken] if self.has_states else keys
        blocks = max((n for n, key in enumerate(ends, start=1) if key in anywhere), default=0)
        return Found(now, held, blocks, unbroken)

    def flush(self) -> None:
        for tier in self:
            tier.flush()

    def pins(self) -> list[Pin]:
        return self._on_disk(DiskStore.pins)

    def shelves(self) -> list[Shelf]:
        """What the folder holds for this model, in any arithmetic."""
        every = self._on_disk(lambda disk: shelves(disk.database))
        return [shelf for shelf in every if shelf.space.model == self.space.model]

    def labels(self, shelf: Shelf) -> list[bytes]:
        return self._on_disk(lambda disk: labels_on(disk.database, shelf))

    def resumable(self, shelf: Shelf) -> set[bytes]:
        return set(self._on_disk(lambda disk: list(resumable_on(disk.database, shelf))))

    def shared_labels(self, realm: str) -> list[bytes]:
        if not self._shared:
            return []
        return self.stored[-1].attempt("read", partial(self._shared.labels, realm), [])

    def report(self) -> None:
        try:
            if self._shared:
                self._shared.find("", [b""])
        except StoreError as error:
            log.warning("--cache-url does not answer, and misses until it does: %s", error)
        for shelf_space, tokens in self._tokens_by_space().items():
            if shelf_space == self.space:
                log.info("The cache folder holds %s tokens for this model.", f"{tokens:,}")
            else:
                log.warning(
                    "The cache folder holds %s tokens of another arithmetic or block size (%s, "
                    "%s), which are never served. `reprise cache migrate` recomputes them.",
                    f"{tokens:,}",
                    shelf_space.arithmetic,
                    shelf_space.block_size,
                )

    def _tokens_by_space(self) -> dict[Space, int]:
        tokens: dict[Space, int] = {}
        for shelf in self.shelves():
            tokens[shelf.space] = tokens.get(shelf.space, 0) + shelf.blocks * shelf.space.block_size
        return tokens

    def _on_disk(self, read: Callable[[DiskStore], list[_T]]) -> list[_T]:
        if not (self.disk and self.disk_tier):
            return []
        return self.disk_tier.attempt("read", partial(read, self.disk), [])
