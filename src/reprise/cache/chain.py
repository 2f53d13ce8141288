"""Block keys."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable
from hashlib import sha256

KEY_BYTES = 32
TOKEN_BYTES = 4
# A block's key with this after it names a hybrid's extra at that block's end.
# No label has that length.
EXTRA = b"extra"


def whole_label_bytes(block_size: int) -> int:
    return KEY_BYTES + block_size * TOKEN_BYTES


def key_of(label: bytes) -> bytes:
    return sha256(label).digest()


def root_key(tenant: str, salt: str | None) -> bytes:
    """The key that a chain starts from. No other tenant and salt have the same one."""
    fields = [field.encode(errors="surrogatepass") for field in (tenant, salt or "")]
    # A block's key hashes a multiple of four bytes, and this hashes an odd number.
    return sha256(b"\0" + b"".join(sha256(field).digest() for field in fields)).digest()


class Chain:
    """A run of tokens, cut into blocks, that only ever grows.

    A block's *label* is its parent's key followed by its own tokens, and its *key* is the SHA-256
    of that. So either one stands for every token up to the block's end.
    """

    __slots__ = ("_keys", "_labels", "block_size", "tokens")

    def __init__(self, root: bytes, tokens: Iterable[int], block_size: int) -> None:
        self.tokens = array("I", tokens)
        self.block_size = block_size
        self._keys = [root]
        self._labels: list[bytes] = []  # Of the blocks that have been hashed.

    def label(self, block: int, stop: int | None = None) -> bytes:
        """The label of the given block, were the chain to end at `stop`."""
        size = self.block_size
        start = block * size
        end = start + size if stop is None else min(stop, start + size)
        return self.key(block) + self.tokens[start:end].tobytes()

    def key(self, blocks: int) -> bytes:
        """The key of the chain's first so many blocks, which must be full."""
        keys, size = self._keys, self.block_size
        if blocks >= len(keys):
            if blocks * size > len(self.tokens):  # Its key would be wrong once the block fills.
                raise IndexError(f"The chain has fewer than {blocks} whole blocks.")
            key, width = keys[-1], size * TOKEN_BYTES
            rest = self.tokens[(len(keys) - 1) * size : blocks * size].tobytes()
            for start in range(0, len(rest), width):
                self._labels.append(label := key + rest[start : start + width])
                keys.append(key := sha256(label).digest())
        return keys[blocks]

    def keys(self, blocks: int) -> list[bytes]:
        """The key of each of the first so many blocks, which must be full."""
        self.key(blocks)
        return self._keys[1 : blocks + 1]

    def labels(self, blocks: int) -> list[bytes]:
        """The labels of the first so many blocks, which must be full."""
        self.key(blocks)
        return self._labels[:blocks]

    def common(self, other: "Chain", limit: int) -> int:
        """How many of its first `limit` tokens another chain starts with too, under one root."""
        size, limit = self.block_size, min(limit, len(other.tokens))
        depths = range(limit // size + 1)
        blocks = bisect_left(depths, True, key=lambda n: self.key(n) != other.key(n)) - 1
        if blocks < 0:
            return 0
        rest = range(blocks * size, limit)
        return next((i for i in rest if self.tokens[i] != other.tokens[i]), limit)

    def copy(self, stop: int) -> "Chain":
        """A new chain of the first `stop` tokens, which need not be hashed again."""
        chain = Chain(self._keys[0], self.tokens[:stop], self.block_size)
        chain._keys = self._keys[: stop // self.block_size + 1]
        chain._labels = self._labels[: stop // self.block_size]
        return chain
