"""What one tenant has cached. It shows no text, since a tenant may serve many salts."""

import time
from typing import Any

from reprise.cache.chain import KEY_BYTES, TOKEN_BYTES
from reprise.cache.forest import Forest
from reprise.engine.engine import Engine


def prefix_id(key: bytes) -> str:
    return key[:8].hex()


class Inventory:
    """Made on the engine's thread, and read on another."""

    def __init__(self, engine: Engine, tenant: str, owner: str | None) -> None:
        """`owner` is the tenant again, or None where tenants share one cache."""
        pins, size = engine.keeper.pins, engine.config.block_size
        pins.expire(time.time())
        self._tiers, self._realm = engine.tiers, owner or ""
        self._labels = engine.scheduler.pool.labels(owner)
        self._label_bytes = KEY_BYTES + size * TOKEN_BYTES
        self._pins = {pin.key: pin for pin in pins.of(tenant)}
        self._totals = {"pinned_tokens": pins.held(tenant) * size, "pin_quota": pins.quota * size}

    def listing(self) -> dict[str, Any]:
        """Each pinned prefix, and each that no other continues, the longest first."""
        places = {name: Forest(labels) for name, labels in self._places().items()}
        usable = Forest(self._usable(places))
        leaves = usable.leaves()
        prefixes = [
            {
                "id": prefix_id(key),
                "tokens": tokens,
                "tiers": [name for name in ("memory", "disk") if key in places[name].labels],
                "pinned_until": self._pins[key].expires if key in self._pins else None,
                "other_arithmetic": None,
            }
            for key, tokens in usable.walk()
            if key in leaves or key in self._pins
        ]
        for name in places.keys() - {"memory", "disk"}:
            unusable = {"tiers": ["disk"], "pinned_until": None, "other_arithmetic": name}
            prefixes += [
                {"id": prefix_id(key), "tokens": tokens, **unusable}
                for key, tokens in places[name].leaves().items()
            ]
        return {"prefixes": sorted(prefixes, key=lambda p: -p["tokens"]), **self._totals}

    def branch(self, id_: str) -> dict[bytes, bytes]:
        """The blocks that go when a prefix is dropped, by key."""
        pinned = (label for pin in self._pins.values() for label in pin.labels)
        forest = Forest([*pinned, *(x for labels in self._places().values() for x in labels)])
        return next((forest.branch(key) for key in forest.labels if prefix_id(key) == id_), {})

    def _usable(self, places: dict[str, Forest]) -> list[bytes]:
        pinned = (label for pin in self._pins.values() for label in pin.labels)
        return [*places["memory"].labels.values(), *places["disk"].labels.values(), *pinned]

    def _places(self) -> dict[str, list[bytes]]:
        """Whole blocks in memory, on disk, and on disk under each other arithmetic."""
        places = {"memory": [x for x in self._labels if len(x) == self._label_bytes], "disk": []}
        if tiers := self._tiers:
            tiers.flush()
            for shelf in tiers.shelves():
                if shelf.realm == self._realm:
                    name = "disk" if shelf.space == tiers.space else shelf.space.arithmetic
                    places.setdefault(name, []).extend(tiers.labels(shelf))
        return places
