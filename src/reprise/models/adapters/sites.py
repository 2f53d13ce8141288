"""Where in a decoder each of an adapter's modules goes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reprise.backends.base import Adapters, Backend, LowRank


class Origin(NamedTuple):
    """Where some rows of a product come from. A decoder stacks, splits and shuffles modules."""

    module: str
    shape: tuple[int, int]  # Of the module's whole weight.
    rows: NDArray[np.intp]


@dataclass
class Sites:
    """The products that take adapters. The reader of a decoder adds each as it builds it."""

    backend: Backend
    shapes: dict[str, tuple[int, int]] = field(default_factory=dict)  # By module.
    _sites: list[tuple[Adapters, Sequence[Origin]]] = field(default_factory=list)

    def add(self, origins: Sequence[Origin]) -> Adapters:
        adapters = self.backend.adapters(origins[0].shape[1], [len(own.rows) for own in origins])
        self.shapes |= {origin.module: origin.shape for origin in origins}
        self._sites.append((adapters, origins))
        return adapters

    def pack(self, modules: Mapping[str, LowRank]) -> list[object]:
        """Any thread may do this."""

        def part(origin: Origin) -> LowRank | None:
            whole = modules.get(origin.module)
            return whole and LowRank(whole.down, whole.up[origin.rows])

        return [adapters.pack(list(map(part, origins))) for adapters, origins in self._sites]

    def load(self, slot: int, packed: Sequence[object]) -> None:
        for (adapters, _), own in zip(self._sites, packed, strict=True):
            adapters.load(slot, own)
