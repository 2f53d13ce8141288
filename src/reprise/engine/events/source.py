"""Telling outside routers which blocks the pool holds, in vLLM's events."""

import os
import time
from array import array
from collections import Counter
from collections.abc import Sequence
from functools import partial
from hashlib import sha256
from typing import Any

import msgspec

from reprise.cache.changes import BlockChange, Change
from reprise.cache.labels import FIRST_PICTURE_ID, Namespace, ids_of, key_of, length_of, parent_of
from reprise.config import EngineConfig
from reprise.engine.branch import RequestState
from reprise.engine.events.block_hashes import BlockHasher, Named
from reprise.engine.events.publisher import Publisher
from reprise.engine.observer import Observer
from reprise.json_settings import KvEventsConfig

Event = dict[str, Any]
_Roots = dict[bytes, tuple[Namespace, Named | None]]
_MEDIUM = {"medium": "GPU", "group_idx": 0}  # vLLM says "GPU" for its main pool on a CPU too.


class EventSource(Observer):
    """The engine's thread only hands changes over. They are hashed and sent on the publisher's."""

    def __init__(
        self, config: EngineConfig, settings: KvEventsConfig, rank: int, placeholder: int
    ) -> None:
        """The `placeholder` is the token that events show at a picture's positions."""
        self._placeholder = placeholder
        self._publisher = Publisher(settings.for_rank(rank))
        self._hasher = BlockHasher(config.prefix_caching_hash_algo)
        self._as_integers = os.environ.get("VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES") != "0"
        self._rank = rank
        self._block_size = config.block_size
        # A first block's hash includes its namespace, which cannot be read back from its label.
        self._namespaces: dict[RequestState, tuple[bytes, tuple[Namespace, Named | None]]] = {}
        self._finished: list[RequestState] = []  # Their last changes are yet to come.
        # vLLM's hash of each cached block, by our key. Only the publisher's thread touches these.
        self._digests: dict[bytes, bytes] = {}
        self._adapters: dict[bytes, Named] = {}

    def on_admit(self, state: RequestState, restored: Counter[str]) -> None:
        namespace, adapter = state.request.options.namespace, state.request.options.adapter
        named = Named(adapter.name, _encodable(adapter.path)) if adapter else None
        namespace = namespace._replace(salt=namespace.salt and _encodable(namespace.salt))
        self._namespaces[state] = state.request.chain.root, (namespace, named)

    def on_finish(self, state: RequestState, reason: str) -> None:
        self._finished.append(state)

    def on_unasked_step(self, state: RequestState) -> None:
        self.on_admit(state, Counter())
        self._finished.append(state)

    def on_cache_changed(self, changes: Sequence[Change]) -> None:
        blocks = (change for change in changes if isinstance(change, BlockChange))
        if full := [block for block in blocks if length_of(block.label) == self._block_size]:
            roots = dict(self._namespaces.values())
            self._publisher.send(partial(self._batch, time.time(), full, roots))
        while self._finished:
            self._namespaces.pop(self._finished.pop(), None)

    def _batch(self, now: float, changes: list[BlockChange], roots: _Roots) -> bytes:
        events: list[Event] = []
        for label, cached in changes:
            event = self._stored(label, roots) if cached else self._removed(label)
            last = events[-1] if events else {}
            # Blocks that continue one another are stored in one event.
            both_stored = event["type"] == last.get("type") == "BlockStored"
            if both_stored and event["parent_block_hash"] == last["block_hashes"][-1]:
                last["block_hashes"] += event["block_hashes"]
                last["token_ids"] += event["token_ids"]
                if "extra_keys" in last or "extra_keys" in event:
                    earlier = last.get("extra_keys") or [None] * (len(last["block_hashes"]) - 1)
                    last["extra_keys"] = earlier + event.get("extra_keys", [None])
            else:
                events.append(event)
        events = events if self._digests else [{"type": "AllBlocksCleared"}]
        return msgspec.msgpack.encode([now, events, self._rank])

    def _removed(self, label: bytes) -> Event:
        gone = self._wire_hash(self._digests.pop(key := key_of(label)))
        self._adapters.pop(key, None)
        return {"type": "BlockRemoved", "block_hashes": [gone], **_MEDIUM}

    def _stored(self, label: bytes, roots: _Roots) -> Event:
        key, tokens, extra_keys = key_of(label), ids_of(label), []
        # The hashes are of the ids, so pictures are told apart there too.
        if parent := self._digests.get(parent_of(label)):
            adapter = self._adapters.get(parent_of(label))
            self._digests[key] = self._hasher.next(parent, tokens, adapter)
        else:
            namespace, adapter = roots[parent_of(label)]
            self._digests[key] = self._hasher.first(tokens, namespace, adapter)
            if namespace.salt:  # vLLM sends the salt itself here.
                extra_keys.append(sha256(namespace.salt.encode()).hexdigest())
        if max(tokens) >= FIRST_PICTURE_ID:
            extra_keys.insert(0, sha256(tokens).hexdigest())
            tokens = array(
                "I", (self._placeholder if id_ >= FIRST_PICTURE_ID else id_ for id_ in tokens)
            )
        if adapter:
            self._adapters[key] = adapter
            extra_keys.insert(0, adapter.name)
        return {
            "type": "BlockStored",
            "block_hashes": [self._wire_hash(self._digests[key])],
            "parent_block_hash": parent and self._wire_hash(parent),
            "token_ids": tokens.tolist(),
            "block_size": self._block_size,
            "lora_id": None,
            "lora_name": adapter and adapter.name,
            "kv_cache_spec_kind": "full_attention",
            **_MEDIUM,
            **({"extra_keys": [extra_keys]} if extra_keys else {}),
        }

    def _wire_hash(self, digest: bytes) -> int | bytes:
        return int.from_bytes(digest[-8:]) if self._as_integers else digest


def _encodable(text: str) -> str:
    """CBOR cannot encode half a surrogate pair."""
    return text.encode(errors="backslashreplace").decode()
