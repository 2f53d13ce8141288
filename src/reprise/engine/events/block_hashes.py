"""vLLM's block hashes, which KV events carry. The cache itself never uses them."""

import os
import pickle
from array import array
from collections.abc import Callable
from hashlib import sha256
from typing import Any, NamedTuple

import cbor2
from xxhash import xxh3_128_digest

from reprise.cache.labels import Namespace
from reprise.config import HashAlgorithm


class Named(NamedTuple):
    """What vLLM knows an adapter by."""

    name: str
    path: str


class BlockHasher:
    def __init__(self, algorithm: HashAlgorithm) -> None:
        self._cbor = algorithm.endswith("_cbor")
        self._digest: Callable[[bytes], bytes] = (
            xxh3_128_digest if algorithm.startswith("xxhash") else lambda b: sha256(b).digest()
        )
        self._origin = self._hash(os.environ.get("PYTHONHASHSEED", "vllm-none-hash"))

    def first(
        self, tokens: "array[int]", namespace: Namespace, adapter: Named | None = None
    ) -> bytes:
        """vLLM has no tenants. Ours is one more extra key, so that their blocks stay apart."""
        extras = ("cache_salt", namespace.salt), ("tenant", namespace.realm)
        given = tuple((name, value) for name, value in extras if value)
        return self.next(self._origin, tokens, adapter, given)

    def next(
        self,
        parent: bytes,
        tokens: "array[int]",
        adapter: Named | None = None,
        extras: tuple[object, ...] = (),
    ) -> bytes:
        extras = (("lora", *adapter), *extras) if adapter else extras
        return self._hash((parent, tuple(tokens), extras or None))

    def _hash(self, value: Any) -> bytes:
        if self._cbor:
            return self._digest(cbor2.dumps(value, canonical=True))
        return self._digest(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
