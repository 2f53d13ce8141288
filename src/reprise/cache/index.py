"""Finding blocks by what they hold."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from sortedcontainers import SortedList

from reprise.cache.labels import common_length, ids_of, key_of, length_of, parent_of


class PrefixIndex:
    """Computed blocks, full or not, by label.

    Siblings are also kept sorted, so the one that has most in common with any label is that
    label's neighbour, however many children the parent has. So a hash table matches to the token,
    as a radix tree does.

    Invariant: no label is a prefix of another.
    """

    def __init__(self, whole_only: bool = False) -> None:
        """Blocks of one token are `whole_only`. Siblings then share nothing, and are not sorted."""
        self._whole_only = whole_only
        self._blocks: dict[bytes, int] = {}
        self._labels: list[bytes] = []  # By block. Empty if the block is not here.
        # By parent's key. Most blocks are only children, and need no list.
        self._children: dict[bytes, bytes | SortedList[bytes]] = {}
        self.get = self._blocks.get
        self.label: Callable[[int], bytes] = self._labels.__getitem__

    def __getitem__(self, block: int) -> bytes:
        return self._labels[block]

    def __len__(self) -> int:
        return len(self._blocks)

    def items(self) -> Iterator[tuple[int, bytes]]:
        return ((block, label) for label, block in self._blocks.items())

    def grow(self, count: int) -> None:
        """So many more block ids have come into use."""
        self._labels += [b""] * count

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

    def continuation(self, label: bytes, most: int) -> "array[int]":
        """About so many ids that follow the label's in some cached chain, if any goes on."""
        ids, known = array("I"), length_of(label)
        while len(ids) < most:
            longer = (own for own in self._neighbours(label + b"\0") if own.startswith(label))
            if not (found := max(longer, key=len, default=None)):
                break
            ids += ids_of(found)[known:]
            label, known = key_of(found), 0
        return ids

    def add(self, run: Sequence[int], labels: Sequence[bytes]) -> None:
        """Each block is the child of the one before. The first must have no `relatives`."""
        blocks, by_block = self._blocks, self._labels
        for block, label in zip(run, labels, strict=True):
            blocks[label], by_block[block] = block, label
        if not self._whole_only:
            self._add_child(labels[0])
            self._children.update(zip(map(parent_of, labels[1:]), labels[1:], strict=True))

    def remove(self, run: Sequence[int]) -> list[bytes]:
        """Returns their labels."""
        blocks, by_block, labels = self._blocks, self._labels, []
        for block in run:
            label, by_block[block] = by_block[block], b""
            del blocks[label]
            labels.append(label)
        if not self._whole_only:
            for label in labels:
                self._remove_child(label)
        return labels

    def _add_child(self, label: bytes) -> None:
        siblings = self._children.setdefault(parent_of(label), label)
        if not isinstance(siblings, bytes):
            siblings.add(label)
        elif siblings is not label:
            self._children[parent_of(label)] = SortedList([siblings, label])

    def _remove_child(self, label: bytes) -> None:
        siblings = self._children[parent := parent_of(label)]
        if isinstance(siblings, bytes) or len(siblings) == 1:
            del self._children[parent]
        else:
            siblings.remove(label)

    def _neighbours(self, label: bytes) -> Sequence[bytes]:
        if self._whole_only:
            return (label,) if label in self._blocks else ()
        siblings = self._children.get(parent_of(label))
        if siblings is None or isinstance(siblings, bytes):
            return (siblings,) if siblings else ()
        before = siblings.irange(None, label, (True, False), reverse=True)
        return [*islice(before, 1), *islice(siblings.irange(label), 1)]
