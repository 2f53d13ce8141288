"""The blocks of the KV cache: who uses each, what it holds, and which may go."""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, MutableSequence, Sequence
from dataclasses import dataclass
from itertools import takewhile

from reprise.cache.chain import KEY_BYTES, Chain
from reprise.cache.eviction import LeastRecent, Policy
from reprise.cache.index import PrefixIndex

_ROOT = -1


@dataclass(frozen=True, slots=True)
class Hit:
    """A cached prefix: whole blocks to share, then the start of a `donor` block to copy."""

    tokens: int = 0
    blocks: tuple[int, ...] = ()
    donor: int | None = None
    reach: int = 0  # How far blocks are cached. A hybrid may not be able to resume there.
    state: int | None = None  # The slot of a recurrent model's.


class BlockPool:
    """Every block is in use, idle (unused but cached), or free.

    Only an idle block with no cached children can be evicted. Whoever uses a block uses all its
    ancestors, so every idle block becomes such a leaf in its turn. Pinned ones go last, but they
    do go: a pin never keeps a request from running.
    """

    pin_overhead = 0  # What a pin keeps besides its blocks, in blocks.

    def __init__(self, capacity: int, policy: Policy | None = None) -> None:
        self.capacity = capacity
        self.evictions = 0
        self._slots = capacity
        # Labels as they come and go, if somebody has set a list here to follow them.
        self.changes: list[tuple[bytes, bool]] | None = None
        self._policy = policy or LeastRecent()
        self._index = PrefixIndex()
        self._users: dict[int, int] = {}
        self._free: list[int] = []
        self._pins: Counter[bytes] = Counter()  # By label, so that they outlast an eviction.
        self._leaves: set[int] = set()  # Those that are on offer to the policy.
        self._pinned_leaves: dict[int, None] = {}
        # By block. Blocks past the end of these have never been touched.
        self._tenants: list[str] = []
        self._parents: list[int] = []
        self._children: list[int] = []

    @property
    def in_use(self) -> int:
        return len(self._users)

    @property
    def available(self) -> int:
        return self.capacity - len(self._users)

    @property
    def usage(self) -> float:
        """The share of the budget that running sequences hold."""
        return min(1.0, (self.capacity - self.available) / self.capacity)

    @property
    def cached(self) -> int:
        return len(self._index)

    @property
    def pinned(self) -> int:
        return len(self._pins)

    def cached_blocks(self, chain: Chain, limit: int) -> int:
        """How many whole blocks of the chain's first `limit` tokens are cached."""
        # A cached block's ancestors are all cached, so there is one edge to look for.
        blocks = range(limit // chain.block_size)
        if not blocks or self._index.get(chain.label(0)) is None:
            return 0
        return bisect_left(blocks, True, key=lambda i: self._index.get(chain.label(i)) is None)

    def match(self, chain: Chain, limit: int) -> Hit:
        """The longest cached prefix of the chain's first `limit` tokens."""
        blocks = self._index.blocks(chain.labels(self.cached_blocks(chain, limit)))
        donor, tokens = self._index.nearest(chain.label(len(blocks), limit))
        tokens += len(blocks) * chain.block_size
        return Hit(tokens, blocks, donor, tokens)

    def continuation(self, chain: Chain, count: int) -> "array[int]":
        """Up to so many tokens that follow the whole chain in some cached prefix."""
        start, chain = len(chain.tokens), chain.copy(len(chain.tokens))
        while len(chain.tokens) < start + count:
            label = chain.label(len(chain.tokens) // chain.block_size)
            block, _ = self._index.relatives(label)
            if block is None or not (more := (self._index.label(block) or b"")[len(label) :]):
                break
            chain.tokens.frombytes(more)
        return chain.tokens[start : start + count]

    def spelling(self, label: bytes) -> "array[int]":
        """The tokens of a cached prefix that reaches this label's end, if there is one."""
        block, _ = self._index.relatives(label)
        parts = []
        while block is not None and block != _ROOT:
            parts.append((self._index.label(block) or b"")[KEY_BYTES:])
            block = self._parents[block]
        return array("I", b"".join(reversed(parts)))

    def claim(self, hit: Hit, size: int, tenant: str) -> list[int] | None:
        """A table of `size` blocks that starts with the hit's, or None if there is no room.

        The donor is not held. It may even be handed out again at once, so copies must be made in
        the order of their claims, and before anything is computed.
        """
        if size - sum(map(self._users.__contains__, hit.blocks)) > self.available:
            return None
        return self._take(hit, size, tenant)

    def allocate(self, tenant: str) -> int:
        """An empty block. One must be available."""
        if not self._free and len(self._tenants) < self._slots:
            self._free.append(len(self._tenants))
            self._tenants.append(tenant)
            self._parents.append(_ROOT)
            self._children.append(0)
        elif not self._free:
            self._evict(self._policy.choose() if self._leaves else next(iter(self._pinned_leaves)))
        block = self._free.pop()
        self._tenants[block] = tenant
        self._users[block] = 1
        return block

    def publish(
        self, chain: Chain, table: MutableSequence[int], start: int, stop: int, last: bool = False
    ) -> None:
        """Let others find the chain's tokens from `start` to `stop`, which are computed.

        A block that is cached already replaces its twin in `table`, if that is full or will never
        be written again (`last`). They are equal bit for bit, so nothing is stored twice.
        """
        size = chain.block_size
        for number in range(start // size, -(-stop // size)):
            own, label = table[number], chain.label(number, stop)
            longer, shorter = self._index.relatives(label)
            if longer is None:
                if shorter is not None:
                    self._unlist(shorter)
                self._list(own, label, table[number - 1] if number else _ROOT)
            elif longer != own:
                whole = (number + 1) * size <= stop
                if (last or whole) and self._merge(own, longer, whole):
                    table[number] = longer

    def release(self, table: MutableSequence[int]) -> None:
        """Stop using a table's blocks. Those that were published stay cached."""
        labels = list(takewhile(bool, map(self._index.label, table)))
        self._policy.use(table[: len(labels)], list(map(hash, labels)))
        self._let_go(table)

    def pin(self, labels: Sequence[bytes], change: int) -> None:
        """Add a pin to each of a chain's blocks or, with -1, take one away."""
        for label in labels:
            self._pins[label] += change
            if not self._pins[label]:
                del self._pins[label]
            if (block := self._index.get(label)) is not None:
                self._withdraw(block)
                self._offer_if_leaf(block)

    def labels(self, tenant: str | None = None) -> list[bytes]:
        """What a tenant, or everybody, has cached."""
        return [
            label for block, label in self._index.items() if tenant in (None, self._tenants[block])
        ]

    def forget(self, labels: Iterable[bytes]) -> None:
        """Drop blocks, with which all their descendants must go. Users must publish no more."""
        for label in labels:
            if (block := self._index.get(label)) is not None:
                self._unlist(block)

    def take_changes(self) -> list[tuple[bytes, bool]]:
        taken, self.changes = self.changes or [], None if self.changes is None else []
        return taken

    def _take(self, hit: Hit, size: int, tenant: str) -> list[int]:
        for block in hit.blocks:
            self._users[block] = self._users.get(block, 0) + 1
        if hit.blocks:
            self._withdraw(hit.blocks[-1])
        return [*hit.blocks, *(self.allocate(tenant) for _ in range(size - len(hit.blocks)))]

    def _merge(self, own: int, twin: int, whole: bool) -> bool:
        """Use the twin from now on, if it can be."""
        self._withdraw(twin)
        self._users[twin] = self._users.get(twin, 0) + 1
        self._let_go([own])
        return True

    def _evict(self, block: int) -> None:
        self.evictions += 1
        self._unlist(block)

    def _discard(self, block: int) -> None:
        self._free.append(block)

    def _list(self, block: int, label: bytes, parent: int) -> None:
        if self.changes is not None:
            self.changes.append((label, True))
        self._index.add(label, block)
        self._parents[block] = parent
        if parent != _ROOT:
            self._children[parent] += 1

    def _unlist(self, block: int) -> None:
        if self.changes is not None:
            self.changes.append((self._index.label(block) or b"", False))
        self._withdraw(block)
        self._index.remove(block)
        self._policy.gone(block)
        if block not in self._users:
            self._discard(block)
        if (parent := self._parents[block]) != _ROOT:
            self._children[parent] -= 1
            self._offer_if_leaf(parent)

    def _let_go(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if others := self._users.pop(block) - 1:
                self._users[block] = others
            elif block not in self._index:
                self._discard(block)
            elif not self._children[block]:
                self._offer_if_leaf(block)

    def _offer_if_leaf(self, block: int) -> None:
        label = self._index.label(block)
        if label is None or self._children[block] or block in self._users:
            return
        if label in self._pins:
            self._pinned_leaves[block] = None
        else:
            self._leaves.add(block)
            self._policy.offer(block)

    def _withdraw(self, block: int) -> None:
        if block in self._leaves:
            self._leaves.remove(block)
            self._policy.withdraw(block)
        else:
            self._pinned_leaves.pop(block, None)
