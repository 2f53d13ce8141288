"""The blocks of the KV cache: who uses each, what it holds, and which goes next."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, MutableSequence, Sequence
from dataclasses import dataclass

from reprise.cache.chain import Chain
from reprise.cache.index import PrefixIndex


@dataclass(frozen=True, slots=True)
class Hit:
    """A cached prefix: whole blocks to share, then the start of a `donor` block to copy."""

    tokens: int = 0
    blocks: tuple[int, ...] = ()
    donor: int | None = None


class BlockPool:
    """Every block is in use, idle (unused but cached), or free.

    Whoever uses a block uses all its ancestors, and releases them after it. So the block that has
    been idle longest has no cached children, and eviction takes only leaves.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._index = PrefixIndex()
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._free: list[int] = []
        self._tenants: list[str] = []  # By block. Blocks past its end have never been touched.

    @property
    def in_use(self) -> int:
        return len(self._users)

    @property
    def available(self) -> int:
        return self.capacity - len(self._users)

    @property
    def cached(self) -> int:
        return len(self._index)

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
        return Hit(len(blocks) * chain.block_size + tokens, blocks, donor)

    def claim(self, hit: Hit, size: int, tenant: str) -> list[int] | None:
        """A table of `size` blocks that starts with the hit's, or None if there is no room.

        The donor is not held. It may even be handed out again at once, so copies must be made in
        the order of their claims, and before anything is computed.
        """
        if size - sum(map(self._users.__contains__, hit.blocks)) > self.available:
            return None
        for block in hit.blocks:
            self._use(block)
        self._touch(hit.donor)
        return [*hit.blocks, *(self.allocate(tenant) for _ in range(size - len(hit.blocks)))]

    def allocate(self, tenant: str) -> int:
        """An empty block. One must be available."""
        if self._free:
            block = self._free.pop()
        elif len(self._tenants) < self.capacity:
            block = len(self._tenants)
            self._tenants.append(tenant)
        else:
            block, _ = self._idle.popitem(last=False)
            self._index.discard(block)
        self._tenants[block] = tenant
        self._users[block] = 1
        return block

    def publish(self, chain: Chain, table: MutableSequence[int], start: int, stop: int) -> None:
        """Let others find the chain's tokens from `start` to `stop`, which are computed.

        A full block that is cached already replaces its twin in `table`. They are equal bit for
        bit, so nothing is stored twice.
        """
        size = chain.block_size
        for number in range(start // size, -(-stop // size)):
            own = table[number]
            listed, replaced = self._index.add(chain.label(number, stop), own)
            if replaced is not None:
                self._free_if_idle(replaced)
            if listed == own:
                continue
            if (number + 1) * size <= stop:
                self._use(listed)
                self.release([own])
                table[number] = listed
            else:
                self._touch(listed)

    def release(self, table: Sequence[int]) -> None:
        """Stop using a table's blocks. Those that were published stay cached."""
        for block in reversed(table):
            if others := self._users.pop(block) - 1:
                self._users[block] = others
            elif block in self._index:
                self._idle[block] = None
            else:
                self._free.append(block)

    def forget(self, tenants: Iterable[str] | None = None) -> None:
        """Drop what these tenants, or all, have cached. Its present users must publish no more."""
        chosen = set(self._tenants if tenants is None else tenants)
        for block in [block for block in self._index if self._tenants[block] in chosen]:
            self._index.discard(block)
            self._free_if_idle(block)

    def _use(self, block: int) -> None:
        self._idle.pop(block, None)
        self._users[block] = self._users.get(block, 0) + 1

    def _touch(self, block: int | None) -> None:
        if block is not None and block in self._idle:
            self._idle.move_to_end(block)

    def _free_if_idle(self, block: int) -> None:
        if block in self._idle:
            del self._idle[block]
            self._free.append(block)
