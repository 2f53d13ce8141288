"""Finding blocks by what they hold."""

from collections.abc import Iterable, Sequence
from itertools import islice

from sortedcontainers import SortedList

from reprise.cache.labels import common_length, parent_of


class PrefixIndex:
    """Computed blocks, full or not, by label.

    Siblings are also kept sorted, so the one that has most in common with any label is that
    label's neighbour, however many children the parent has. So a hash table matches to the token,
    as a radix tree does.

    Invariant: no label is a prefix of another.
    """

    def __init__(self) -> None:
        self._blocks: dict[bytes, int] = {}
        self._labels: dict[int, bytes] = {}
        # By parent's key. Most blocks are only children, and need no list.
        self._children: dict[bytes, bytes | SortedList[bytes]] = {}
        self.get = self._blocks.get
        self.label = self._labels.get
        self.items = self._labels.items

    def __getitem__(self, block: int) -> bytes:
        return self._labels[block]

    def __contains__(self, block: int) -> bool:
        return block in self._labels

    def __len__(self) -> int:
        return len(self._labels)

    def blocks(self, labels: Iterable[bytes]) -> tuple[int, ...]:
        return tuple(map(self._blocks.__getitem__, labels))

    def nearest(self, label: bytes) -> tuple[int | None, int]:
        """The sibling with the longest prefix in common with `label`, and that prefix's length."""
        block, tokens = None, 0
        for other in self._neighbours(label):
            common = common_length(label, other)
            if common > tokens:
                block, tokens = self._blocks[other], common
        return block, tokens

    def relatives(self, label: bytes) -> tuple[int | None, int | None]:
        """A block that holds all of the label's tokens, or else one that holds a prefix of them."""
        shorter = None
        for other in self._neighbours(label):
            if other.startswith(label):
                return self._blocks[other], None
            if label.startswith(other):
                shorter = self._blocks[other]
        return None, shorter

    def add(self, label: bytes, block: int) -> None:
        """The label must have no `relatives`."""
        self._blocks[label] = block
        self._labels[block] = label
        siblings = self._children.setdefault(parent_of(label), label)
        if not isinstance(siblings, bytes):
            siblings.add(label)
        elif siblings is not label:
            self._children[parent_of(label)] = SortedList([siblings, label])

    def remove(self, block: int) -> bytes:
        label = self._labels.pop(block)
        del self._blocks[label]
        siblings = self._children[parent := parent_of(label)]
        if isinstance(siblings, bytes) or len(siblings) == 1:
            del self._children[parent]
        else:
            siblings.remove(label)
        return label

    def _neighbours(self, label: bytes) -> Sequence[bytes]:
        siblings = self._children.get(parent_of(label))
        if siblings is None or isinstance(siblings, bytes):
            return (siblings,) if siblings else ()
        before = siblings.irange(None, label, (True, False), reverse=True)
        return [*islice(before, 1), *islice(siblings.irange(label), 1)]
