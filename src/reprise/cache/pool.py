"""The blocks of the KV cache: who uses each, what it holds, and which may go."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Container, Iterable, Mapping, MutableSequence, Sequence
from itertools import takewhile
from typing import NamedTuple

from reprise.cache.chain import Chain
from reprise.cache.changes import BlockChange, Change
from reprise.cache.eviction import LeastRecent, Policy
from reprise.cache.index import PrefixIndex
from reprise.cache.lease import Hit, Lease, Worth

ROOT = -1  # The parent of a first block.


class Vacancies(NamedTuple):
    """Memory to give back to the system."""

    blocks: Sequence[int] = ()
    extras: Sequence[int] = ()


class BlockPool:
    """Every block is in use, idle (unused but cached), or free.

    Only an idle block with no cached children can be evicted. Whoever uses a block uses all its
    ancestors, so every idle block becomes such a leaf in its turn. Pinned ones go last, but they
    do go: a pin never keeps a request from running.
    """

    # These differ in a hybrid model's pool. See hybrid.py.
    is_hybrid = False
    can_rewind = True  # To before a wrong guess, as a recurrent state cannot.
    bare: Container[int] = ()  # Blocks that have lost their sliding layers' keys.
    pin_overhead = 0  # What a pin keeps besides its blocks, in blocks.

    def __init__(self, capacity: int, policy: Policy | None = None) -> None:
        self.capacity = capacity
        self.evictions = 0
        self._slots = capacity
        # Recorded only if somebody has set a list here.
        self.changes: list[Change] | None = None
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
    def filled(self) -> int:
        """Blocks' worth of all that is cached or in use."""
        return len(self._tenants) - len(self._free)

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

    def claim(self, hit: Hit, blocks: int, tenant: str) -> list[int] | None:
        """A table of so many blocks that starts with the hit's, or None if there is no room.

        The donor is not held. It may even be handed out again at once, so copies must be made in
        the order of their claims, and before anything is computed.
        """
        if blocks - sum(map(self._users.__contains__, hit.blocks)) > self.available:
            return None
        return self._take(hit, blocks, tenant)

    def lease(
        self,
        chain: Chain,
        table: MutableSequence[int],
        hit: Hit,
        resume_points: Mapping[int, Worth],
    ) -> Lease | None:
        """To follow each `claim` at once. Only a hybrid's pool has more than blocks to lend."""
        return None

    def allocate(self, tenant: str) -> int:
        """An empty block. One must be available."""
        if not self._free and len(self._tenants) < self._slots:
            self._free.append(len(self._tenants))
            self._tenants.append(tenant)
            self._parents.append(ROOT)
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
                self._list(own, label, table[number - 1] if number else ROOT)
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
                self._lose_block(block)

    def take_changes(self) -> list[Change]:
        if not self.changes:
            return []
        changes, self.changes = self.changes, []
        return changes

    def take_copies(self) -> list[tuple[int, int]]:
        """(from, to) blocks, to copy before anything else is read or written."""
        return []

    def take_vacancies(self) -> Vacancies:
        """For after all copies."""
        return Vacancies()

    def block_states(self, chain: Chain, start: int, stop: int) -> Iterable[tuple[int, int]]:
        """Each recurrent state after `start` to `stop` blocks, last first: the count, its slot."""
        return ()

    def _take(self, hit: Hit, blocks: int, tenant: str) -> list[int]:
        for block in hit.blocks:
            self._users[block] = self._users.get(block, 0) + 1
        if hit.blocks:
            self._withdraw(hit.blocks[-1])
        return [*hit.blocks, *(self.allocate(tenant) for _ in range(blocks - len(hit.blocks)))]

    def _merge(self, own: int, twin: int, whole: bool) -> bool:
        """Use the twin from now on, if it can be."""
        self._withdraw(twin)
        self._users[twin] = self._users.get(twin, 0) + 1
        self._let_go([own])
        return True

    def _evict(self, block: int) -> None:
        self.evictions += 1
        self._lose_block(block)

    def _lose_block(self, block: int) -> None:
        """Its tokens are gone, as they are not when it gives way to a longer block."""
        self._unlist(block)

    def _discard(self, block: int) -> None:
        self._free.append(block)

    def _list(self, block: int, label: bytes, parent: int) -> None:
        if self.changes is not None:
            self.changes.append(BlockChange(label, cached=True))
        self._index.add(label, block)
        self._parents[block] = parent
        if parent != ROOT:
            self._children[parent] += 1

    def _unlist(self, block: int) -> None:
        if self.changes is not None:
            self.changes.append(BlockChange(self._index[block], cached=False))
        self._withdraw(block)
        self._index.remove(block)
        self._policy.gone(block)
        if block not in self._users:
            self._discard(block)
        if (parent := self._parents[block]) != ROOT:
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
