"""A set of blocks, arranged as the prefixes that they make up."""

from array import array
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator

from reprise.cache.chain import Chain
from reprise.cache.labels import ids_of, key_of, length_of, parent_of


class PrefixTree:
    """It has a root for each namespace. A block that is not full has a key, but no children."""

    def __init__(self, labels: Iterable[bytes]) -> None:
        self.labels = {key_of(label): label for label in labels}
        self._children: defaultdict[bytes, list[bytes]] = defaultdict(list)
        for key, label in self.labels.items():
            self._children[parent_of(label)].append(key)

    def walk(self) -> Iterator[tuple[bytes, int]]:
        """Each block's key and the tokens up to its end, parents first."""
        stack = [(root, 0) for root in self._children if root not in self.labels]
        while stack:
            parent, tokens = stack.pop()
            for key in self._children.get(parent, ()):
                stack.append((key, tokens + length_of(self.labels[key])))
                yield stack[-1]

    def leaves(self) -> dict[bytes, int]:
        return {key: tokens for key, tokens in self.walk() if key not in self._children}

    def chain(self, key: bytes, block_size: int) -> Chain:
        """The tokens up to a block's end, in blocks of any size."""
        parts = []
        while label := self.labels.get(key):
            key = parent_of(label)
            parts.append(ids_of(label))
        return Chain(key, array("I", b"".join(reversed(parts))), block_size)

    def branch(self, key: bytes, spared: Container[bytes]) -> dict[bytes, bytes]:
        """A block, all that continue it, and its ancestors up to a fork or a spared one."""
        while (parent := parent_of(self.labels[key])) in self.labels:
            if len(self._children[parent]) > 1 or parent in spared:
                break
            key = parent
        return self.subtrees([key])

    def subtrees(self, keys: list[bytes]) -> dict[bytes, bytes]:
        """These blocks and all that continue them, as labels by key."""
        found: dict[bytes, bytes] = {}
        while keys:
            if (key := keys.pop()) not in found:
                found[key] = self.labels[key]
                keys += self._children.get(key, ())
        return found
