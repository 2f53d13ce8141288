"""The bytes that name a block. No other module knows their layout.

A block's *label* is its parent's key followed by one 32-bit id for each of its positions, and its
*key* is the SHA-256 of the label. So either one stands for the whole prefix up to the block's end.
Labels sort by parent and then by ids, and the label of a partly filled block is a prefix of the
label that it will have when full. Labels are stored on disk and in Valkey, so this cannot change.
"""

from array import array
from collections.abc import Callable, Iterator
from hashlib import sha256, shake_128
from operator import itemgetter
from typing import NamedTuple

_KEY_BYTES = 32
_ID_BYTES = 4
FIRST_PICTURE_ID = 1 << 31  # A token's id is below it.
_STATE_SUFFIX = b"extra"  # Five bytes, so that no block's label has the length of a state's.
_ADAPTED = b"adapter:"  # Starts the root of each namespace that has one.

# Whether the column `label` holds a block's label, and not a state's.
SQL_IS_BLOCK = f"length(label) % {_ID_BYTES} = 0"


class Namespace(NamedTuple):
    """Everything besides the prompt that two requests must have in common to share blocks."""

    realm: str = ""  # Whose cache it is: the tenant's, or "" if all tenants share one.
    salt: str | None = None
    adapter: str | None = None  # The digest of its weights.

    @property
    def root(self) -> bytes:
        """The parent key of every first block. No other namespace has the same one."""
        given = self if self.adapter else self[:2]
        fields = ((field or "").encode(errors="surrogatepass") for field in given)
        # This hashes an odd number of bytes and a block an even number, so they cannot collide.
        root = sha256(b"\0" + b"".join(sha256(field).digest() for field in fields)).digest()
        return (_ADAPTED + root)[:_KEY_BYTES] if self.adapter else root


def is_adapted(root: bytes) -> bool:
    """Whether the base model would be the wrong one to compute a stored chain again."""
    return root.startswith(_ADAPTED)


def picture_ids(digest: bytes, count: int) -> "array[int]":
    """For so many positions. Each has 31 bits of the digest, so four tell any pictures apart."""
    random = array("I", shake_128(digest).digest(count * _ID_BYTES))
    return array("I", map(FIRST_PICTURE_ID.__or__, random))


def label_of(parent: bytes, ids: "array[int]") -> bytes:
    return parent + ids.tobytes()


def key_of(label: bytes) -> bytes:
    return sha256(label).digest()


def hash_blocks(
    parent: bytes, ids: "array[int]", block_size: int
) -> tuple[list[bytes], list[bytes]]:
    """The labels and the keys of consecutive full blocks."""
    labels, keys, packed, width = [], [], ids.tobytes(), block_size * _ID_BYTES
    for start in range(0, len(packed), width):
        labels.append(label := parent + packed[start : start + width])
        keys.append(parent := sha256(label).digest())
    return labels, keys


# Called several times for each block that is cached or evicted, so it runs in C.
parent_of: Callable[[bytes], bytes] = itemgetter(slice(_KEY_BYTES))


def ids_of(label: bytes) -> "array[int]":
    return array("I", label[_KEY_BYTES:])


def length_of(label: bytes) -> int:
    """How many positions the block holds."""
    return (len(label) - _KEY_BYTES) // _ID_BYTES


def label_bytes(positions: int) -> int:
    return _KEY_BYTES + positions * _ID_BYTES


def prefixes_of(label: bytes) -> Iterator[bytes]:
    """The labels that the block had as it filled, from its first position to all of them."""
    return (label[: label_bytes(count + 1)] for count in range(length_of(label)))


def common_length(a: bytes, b: bytes) -> int:
    """How many leading positions are the same in two blocks of one parent."""
    size = min(len(a), len(b))
    difference = int.from_bytes(a[:size]) ^ int.from_bytes(b[:size])
    return (size - (difference.bit_length() + 7) // 8 - _KEY_BYTES) // _ID_BYTES


def state_label(key: bytes) -> bytes:
    """Names the recurrent state at the end of a block. The tiers store it as the block's child."""
    return key + _STATE_SUFFIX


def is_state(label: bytes) -> bool:
    return label[_KEY_BYTES:] == _STATE_SUFFIX
