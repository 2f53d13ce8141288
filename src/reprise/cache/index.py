"""Finding blocks by what they hold."""

from collections.abc import Iterator

from sortedcontainers import SortedList

from reprise.cache.chain import KEY_BYTES, TOKEN_BYTES


class PrefixIndex:
    """Computed blocks, full or not, by label.

    Labels are also kept sorted. Siblings start with the same key, so the one that has most in
    common with any label is that label's neighbour, however many children the parent has. That
    gives a hash table a radix tree's reach: matching to the token.

    Invariant: no label is the start of another.
    """

    def __init__(self) -> None:
        self._blocks: dict[bytes, int] = {}
        self._labels: dict[int, bytes] = {}
        self._sorted: SortedList[bytes] = SortedList()
        self.get = self._blocks.get

    def __contains__(self, block: int) -> bool:
        return block in self._labels

    def __iter__(self) -> Iterator[int]:
        return iter(self._labels)

    def __len__(self) -> int:
        return len(self._labels)

    def nearest(self, label: bytes) -> tuple[int | None, int]:
        """The sibling that starts most like `label`, and how many tokens they have in common."""
        block, tokens = None, 0
        for other in self._neighbours(label):
            common = (_common_bytes(label, other) - KEY_BYTES) // TOKEN_BYTES
            if common > tokens:
                block, tokens = self._blocks[other], common
        return block, tokens

    def add(self, label: bytes, block: int) -> tuple[int, int | None]:
        """List `block`, unless another already holds all of its tokens.

        Returns the block that is now listed for those tokens, and any shorter one that it replaced.
        """
        replaced = None
        for other in self._neighbours(label):
            if other.startswith(label):
                return self._blocks[other], None
            if label.startswith(other):
                replaced = self._blocks[other]
        if replaced is not None:
            self.discard(replaced)
        self._blocks[label] = block
        self._labels[block] = label
        self._sorted.add(label)
        return block, replaced

    def discard(self, block: int) -> None:
        if (label := self._labels.pop(block, None)) is not None:
            del self._blocks[label]
            self._sorted.remove(label)

    def _neighbours(self, label: bytes) -> list[bytes]:
        before = next(self._sorted.irange(None, label, (True, False), reverse=True), None)
        after = next(self._sorted.irange(label), None)
        return [other for other in (before, after) if other is not None]


def _common_bytes(a: bytes, b: bytes) -> int:
    size = min(len(a), len(b))
    difference = int.from_bytes(a[:size]) ^ int.from_bytes(b[:size])
    return size - (difference.bit_length() + 7) // 8
