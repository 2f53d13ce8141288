"""Blocks in Valkey or Redis, for replicas to share. Its own memory limit does the evicting."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from reprise.cache.labels import key_of, label_bytes
from reprise.cache.pins import Pin
from reprise.errors import InvalidValue
from reprise.tiers.store import DIGEST_BYTES, FORMAT, Entry, Space, StoreError, pinned_keys
from reprise.tiers.tier import TierCounts

LIFETIME_SECONDS = 24 * 3600  # Since an entry's last use.
_WAIT_SECONDS = 1


class ValkeyStore:
    name = "valkey"

    def __init__(self, url: str, space: Space) -> None:
        try:
            import valkey
        except ImportError as error:
            raise InvalidValue(
                "cache_url needs the valkey client. Run `pip install valkey`.",
                "cache_url",
            ) from error
        self._errors = valkey.ValkeyError, OSError
        self._space = space
        self.counts = TierCounts()
        try:
            waits = {"socket_timeout": _WAIT_SECONDS, "socket_connect_timeout": _WAIT_SECONDS}
            self._client: Any = valkey.Valkey.from_url(url, **waits)
            self._client.connection_pool.make_connection()  # Checks the options without connecting.
        except (ValueError, TypeError) as error:
            # The URL is not repeated, since it may hold a password.
            raise InvalidValue(
                "cache_url must be like valkey://host:6379 or redis://:password@host:6379/0.",
                "cache_url",
            ) from error

    def find(self, realm: str, keys: Sequence[bytes]) -> set[bytes]:
        with self._round_trip() as batch:
            for name in self._names(realm, keys):
                batch.exists(name)
            return {key for key, there in zip(keys, batch.execute(), strict=True) if there}

    def read(self, realm: str, keys: Sequence[bytes]) -> list[bytes | None]:
        with self._round_trip():
            return list(self._client.mget(self._names(realm, keys)))

    def labels(self, realm: str) -> list[bytes]:
        end = DIGEST_BYTES + label_bytes(self._space.block_size)
        with self._round_trip() as batch:
            names = list(self._client.scan_iter(f"{self._prefix(realm)}:{self._space.id}:*", 1000))
            for name in names:
                batch.getrange(name, DIGEST_BYTES, end - 1)
            # A state's label is shorter, so that many bytes of it do not hash to its name.
            found = zip(names, batch.execute(), strict=True)
            whole = ((name, own) for name, own in found if DIGEST_BYTES + len(own) == end)
            return [own for name, own in whole if name.endswith(key_of(own).hex().encode())]

    def write(self, realm: str, keys: Sequence[bytes], entries: Sequence[Entry]) -> None:
        with self._round_trip() as batch:
            for entry in entries:
                (name,) = self._names(realm, [entry.key])
                batch.set(name, entry.payload, ex=LIFETIME_SECONDS, nx=True)
            self._extend_expiry(batch, realm, keys, LIFETIME_SECONDS)

    def delete(self, realm: str, keys: Sequence[bytes] | None) -> None:
        with self._round_trip() as batch:
            if keys is None:
                names = self._client.scan_iter(f"{self._prefix(realm)}:*", count=1000)
            else:
                names = self._names(realm, keys)
            for name in names:
                batch.unlink(name)
            batch.execute()

    def pin(self, pin: Pin) -> None:
        with self._round_trip() as batch:
            seconds = math.ceil(pin.expires - time.time())
            self._extend_expiry(batch, pin.realm, pinned_keys(pin), seconds)

    def unpin(self, pin: Pin, shared: int, until: float) -> None:
        """Another replica may have pinned the same blocks, so they are left to expire."""

    def _extend_expiry(self, batch: Any, realm: str, keys: Sequence[bytes], seconds: int) -> None:
        for name in reversed(self._names(realm, keys)):
            batch.expire(name, seconds, gt=True)
        batch.execute()

    def _prefix(self, realm: str) -> str:
        return f"reprise:{FORMAT}:{self._space.model}:{realm}"

    def _names(self, realm: str, keys: Sequence[bytes]) -> list[str]:
        prefix = f"{self._prefix(realm)}:{self._space.id}"
        return [f"{prefix}:{key.hex()}" for key in keys]

    @contextmanager
    def _round_trip(self) -> Iterator[Any]:
        try:
            with self._client.pipeline(transaction=False) as batch:
                yield batch
        except self._errors as error:
            raise StoreError(f"{error!s:.200}") from error
