"""What one tenant has cached. It shows no text, since a tenant may serve many salts."""

from collections.abc import Iterable
from typing import Any

from reprise.cache.labels import length_of
from reprise.cache.tree import PrefixTree
from reprise.engine.engine import Engine

_TIERS = ("memory", "host", "disk", "valkey")


def prefix_id(key: bytes) -> str:
    return key[:8].hex()


class Inventory:
    """It is copied on the engine's thread, and the slow work on it is done on another."""

    def __init__(self, engine: Engine, tenant: str, owner: str | None) -> None:
        """`owner` equals `tenant`, or is None if all tenants share one cache."""
        pins, size = engine.retention.pins, engine.config.block_size
        engine.retention.expire_pins()
        self._tiers, self._realm = engine.tiers, owner or ""
        self._labels = engine.scheduler.pool.labels(owner)
        self._block_size = size
        self._pins = {pin.key: pin for pin in pins.of(tenant)}
        self._all_pins = {pin.key for pin in pins.of()}
        self._totals = {"pinned_tokens": pins.held(tenant) * size, "pin_quota": pins.quota * size}

    def listing(self) -> dict[str, Any]:
        """Every prefix that is pinned or that no other extends, the longest first."""
        places = {name: PrefixTree(labels) for name, labels in self._places().items()}
        usable = PrefixTree(self._with_pins(places[name].labels.values() for name in _TIERS))
        leaves = usable.leaves()
        prefixes = [
            {
                "id": prefix_id(key),
                "tokens": tokens,
                "tiers": [name for name in _TIERS if key in places[name].labels],
                "pinned_until": self._pins[key].expires if key in self._pins else None,
                "other_arithmetic": None,
            }
            for key, tokens in usable.walk()
            if key in leaves or key in self._pins
        ]
        for name in places.keys() - _TIERS:
            unusable = {"tiers": ["disk"], "pinned_until": None, "other_arithmetic": name}
            prefixes += [
                {"id": prefix_id(key), "tokens": tokens, **unusable}
                for key, tokens in places[name].leaves().items()
            ]
        return {"prefixes": sorted(prefixes, key=lambda p: -p["tokens"]), **self._totals}

    def branch(self, id_: str) -> dict[bytes, bytes]:
        """The blocks that dropping a prefix removes: their labels, by key."""
        tree = PrefixTree(self._with_pins(self._places().values()))
        return next(
            (tree.branch(key, self._all_pins) for key in tree.labels if prefix_id(key) == id_), {}
        )

    def _with_pins(self, groups: Iterable[Iterable[bytes]]) -> set[bytes]:
        return set[bytes]().union(*groups, *(pin.labels for pin in self._pins.values()))

    def _places(self) -> dict[str, list[bytes]]:
        """Whole blocks in each tier, and on disk under each other arithmetic."""
        places: dict[str, list[bytes]] = {name: [] for name in _TIERS}
        places["memory"] = [label for label in self._labels if length_of(label) == self._block_size]
        if tiers := self._tiers:
            tiers.flush()
            places["host"] = tiers.host.labels(self._realm) if tiers.host else []
            places["valkey"] = tiers.valkey_labels(self._realm)
            for partition in tiers.partitions():
                if partition.realm == self._realm:
                    name = "disk" if partition.space == tiers.space else partition.space.arithmetic
                    places.setdefault(name, []).extend(tiers.labels(partition))
        return places
