"""The KV cache's bookkeeping: who uses each block, what it holds, and what is evicted next."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import takewhile

from reprise.cache.chain import Chain
from reprise.cache.changes import BlockChange, Change
from reprise.cache.eviction import Policy, named_policy
from reprise.cache.group import LayerGroup
from reprise.cache.index import PrefixIndex
from reprise.cache.layout import Layout
from reprise.cache.sequence import FORK_MARGIN, BaseSequence, Hit, RetentionPriority
from reprise.cache.slots import Copy, Slot, SlotMap
from reprise.cache.states import StateGroup, StatePlan
from reprise.cache.windows import WindowGroup

ROOT = -1  # The parent of a first block.
_MEDIUM_LIFETIME = 1 / 4  # Of an entry of medium priority, as a share of a block's.


class BlockPool:
    """Blocks, which hold the full-attention layers' keys, and the other layer groups' entries.

    All share one budget of bytes. `capacity`, `available` and `filled` count it in whole blocks.

    A block is in use, idle (unused but cached), or free. Only an idle block with no cached children
    can be evicted. Whoever uses a block uses all its ancestors, so every idle block becomes such a
    leaf in its turn. Pinned ones go last, but they do go: a pin never keeps a request from running.
    """

    def __init__(
        self,
        capacity: int,
        policy: Policy | str = "lru",
        layout: Layout | None = None,
        block_size: int = 16,
        tiered: bool = False,
    ) -> None:
        self.capacity = capacity
        self.layout = layout or Layout(block=1)
        self.evictions = 0
        self.changes: list[Change] | None = None  # Recorded only if somebody has set a list here.
        self.slots = SlotMap(self.layout, capacity)
        self.index = PrefixIndex()
        self.pins: Counter[bytes] = Counter()  # By label, so that they outlast an eviction.
        self.free_bytes = self._budget = self.layout.budget(capacity)
        self._whole_bytes, self._block_bytes = self.layout.whole, self.layout.least

        self._states = StateGroup(self, block_size, tiered) if self.layout.state else None
        windows = WindowGroup(self, block_size) if self.layout.window_block else None
        self._groups: list[LayerGroup] = [group for group in (windows, self._states) if group]
        # For each priority: the entries that nobody holds, and since when, the oldest first.
        self.queues: list[dict[tuple[LayerGroup, int], int]] = [{} for _ in RetentionPriority]
        self.clock = 0  # Counts the sequences that have ended.
        self._last_used: dict[int, int] = {}  # By block, if there are entries to compare with.

        self._policy = named_policy(policy, capacity, layout) if isinstance(policy, str) else policy
        self._refs: dict[int, int] = {}
        self._free: list[int] = []
        self._leaves: set[int] = set()  # The policy's candidates for eviction.
        self._pinned_leaves: dict[int, None] = {}
        # By block. Ids past the end of these have never been used.
        self._tenants: list[str] = []
        self._parents: list[int] = []
        self._children: list[int] = []

    @property
    def in_use(self) -> int:
        return len(self._refs)

    @property
    def available_bytes(self) -> int:
        """Those that are free, or that eviction can free."""
        available = self._budget - len(self._refs) * self._block_bytes
        for group in self._groups:
            available -= len(group.refs) * group.entry_bytes
        return available

    @property
    def available(self) -> int:
        return self.available_bytes // self._whole_bytes

    @property
    def usage(self) -> float:
        """The share of the budget that running sequences hold."""
        most = self._budget // self._whole_bytes
        return min(1.0, (most - self.available) / most)

    @property
    def filled(self) -> int:
        """All that is cached or in use."""
        return -((self.free_bytes - self._budget) // self._whole_bytes)

    @property
    def cached(self) -> int:
        return len(self.index)

    @property
    def pinned(self) -> int:
        return len(self.pins)

    def cached_blocks(self, chain: Chain, limit: int) -> int:
        """How many whole blocks of the chain's first `limit` tokens are cached."""
        # A cached block's ancestors are all cached, so there is one edge to look for.
        blocks = range(limit // chain.block_size)
        if not blocks or self.index.get(chain.label(0)) is None:
            return 0
        return bisect_left(blocks, True, key=lambda i: self.index.get(chain.label(i)) is None)

    def match(self, chain: Chain, limit: int) -> Hit:
        """The longest prefix of the chain's first `limit` tokens that every group can resume at."""
        hit = longest = self._match_blocks(chain, limit)
        while self._groups:
            position = min(group.last_resumable(chain, hit) for group in self._groups)
            if position == hit.tokens:
                break
            hit = self._match_blocks(chain, position)._replace(cached_length=longest.tokens)
        return hit

    def allocate(self, sequence: BaseSequence, hit: Hit, tokens: int | None = None) -> bool:
        """Give a sequence the hit, and blocks for all its tokens or so many, if there is room."""
        chain, refs = sequence.chain, self._refs
        new_blocks = -(-(tokens or len(chain.tokens)) // chain.block_size) - len(hit.blocks)
        idle_blocks = len(hit.blocks) - sum(map(refs.__contains__, hit.blocks))
        needed = new_blocks * self._whole_bytes + idle_blocks * self._block_bytes
        needs = {group: group.needs(chain, hit) for group in self._groups}
        for group, entries in needs.items():
            idle_entries = sum(entry not in group.refs for entry in entries)
            needed += idle_entries * group.entry_bytes + group.sequence_bytes
        if needed > self.available_bytes:
            return False

        for group, entries in needs.items():
            for entry in entries:
                group.hold(entry)
        for block in hit.blocks:
            refs[block] = refs.get(block, 0) + 1
        if hit.blocks:
            self._protect(hit.blocks[-1])
        sequence.table.extend(hit.blocks)
        for number in range(new_blocks):
            self.append_block(sequence, None if number else hit.partial_block)
        sequence.computed, sequence.kept_points = hit.tokens, dict(sequence.resume_points)
        if hit.cached_length >= hit.tokens + FORK_MARGIN:
            sequence.keep_fork(hit.cached_length)
        for group, entries in needs.items():
            group.start(sequence, entries)
        return True

    def append_block(self, sequence: BaseSequence, original: int | None = None) -> None:
        """Add an empty block, or a copy of one, to the sequence's table. One must be available."""
        # The original is not held, so that a hit needs no more room than a miss.
        old_slots = () if original is None else self.slots.of_block(original)
        self.make_room(self._whole_bytes)
        if not self._free:
            self._free.append(len(self._tenants))
            self._tenants.append("")
            self._parents.append(ROOT)
            self._children.append(0)
        sequence.table.append(block := self._free.pop())
        self._tenants[block], self._refs[block] = sequence.tenant, 1
        self.free_bytes -= self._block_bytes
        if original is None:
            self.slots.add_block(block)
        else:
            self.slots.add_copy(block, original, old_slots)
        for group in self._groups:
            group.allocated(block)

    def plan(self, spans: Sequence[tuple[BaseSequence, int, int, int]]) -> None:
        """The next step will compute each of these sequences from a start to a stop."""
        for group in self._groups:
            for sequence, start, stop, _ in spans:
                group.plan(sequence, start, stop)

    def advance(self, sequence: BaseSequence, restored: bool = False) -> None:
        """Follow a sequence's `computed`, once the blocks up to there are published."""
        for group in self._groups:
            group.advance(sequence, restored)

    def state_plans(self, sequences: Iterable[BaseSequence]) -> list[StatePlan]:
        """For the planned step. Like all slots, these are valid until the next allocation."""
        return list(map(self._states.state_plan, sequences)) if self._states else []

    def fetch_slots(self, sequence: BaseSequence, depths: range) -> list[tuple[Slot, ...]]:
        """What a tier must fill for a sequence to resume: these blocks, and then any state."""
        slots = [self.slots.of_block(sequence.table[depth]) for depth in depths]
        return [*slots, (self._states.own_slot(sequence),)] if self._states else slots

    def checkpoints(self, chain: Chain, first: int, last: int) -> list[tuple[int, Slot]]:
        """The states saved after `first` to `last` blocks, last first, each with that count."""
        return list(self._states.at_block_ends(chain, first, last)) if self._states else []

    def publish(self, sequence: BaseSequence, start: int, stop: int, last: bool = False) -> None:
        """Let others find the sequence's tokens from `start` to `stop`, which are computed.

        If an equal block is cached already, the sequence swaps its own for that, provided that it
        will not write there again: the block is full, or this is the sequence's `last` call.
        """
        chain, table, size = sequence.chain, sequence.table, sequence.chain.block_size
        parent_is_new = False  # Then it has no children to compare with.
        for number in range(start // size, -(-stop // size)):
            own, label = table[number], chain.label(number, stop)
            longer, shorter = (None, None) if parent_is_new else self.index.relatives(label)
            if parent_is_new := longer is None:
                if shorter is not None:
                    self._uncache(shorter, replaced=True)
                self._cache(own, label, table[number - 1] if number else ROOT)
            elif longer != own:
                full = (number + 1) * size <= stop
                if (last or full) and all(group.merge(own, longer, full) for group in self._groups):
                    self._protect(longer)
                    self._refs[longer] = self._refs.get(longer, 0) + 1
                    self._release([own])
                    table[number] = longer

    def free(self, sequence: BaseSequence) -> None:
        """Take back all that a sequence holds. What it has published stays cached."""
        table = sequence.table
        for group in self._groups:
            group.finish(sequence)
        if self._groups:
            self._last_used.update(dict.fromkeys(table, self.clock))
        labels = list(takewhile(bool, map(self.index.label, table)))
        self._policy.use(table[: len(labels)], list(map(hash, labels)))
        self._release(table)
        self.clock += 1
        del table[:]
        sequence.computed = 0

    def pin(self, labels: Sequence[bytes], change: int) -> None:
        """Add a pin to each of a chain's blocks or, with -1, take one away."""
        for label in labels:
            if count := self.pins.pop(label, 0) + change:
                self.pins[label] = count
            if (block := self.index.get(label)) is not None:
                self._protect(block)
                self._expose_if_leaf(block)
        for group in self._groups:
            group.pin(labels, change)

    def labels(self, tenant: str | None = None) -> list[bytes]:
        """What a tenant, or everybody, has cached."""
        cached = self.index.items()
        return [label for block, label in cached if tenant in (None, self._tenants[block])]

    def forget(self, labels: Iterable[bytes]) -> None:
        """Drop blocks, which must include their descendants. Their users must publish no more."""
        for label in labels:
            if (block := self.index.get(label)) is not None:
                self._uncache(block)

    def take_changes(self) -> list[Change]:
        if not self.changes:
            return []
        changes, self.changes = self.changes, []
        return changes

    def take_copies(self) -> tuple[Copy, ...]:
        """What the device must copy, in this order, before it reads or writes anything else."""
        copies, self.slots.copies = tuple(self.slots.copies), []
        return copies

    def record(self, change: Change) -> None:
        if self.changes is not None:
            self.changes.append(change)

    def make_room(self, nbytes: int) -> None:
        """Evict low entries, then blocks and medium entries by age, then high ones, then pins."""
        low, medium, high, pinned = self.queues
        while self.free_bytes < nbytes:
            block = self._policy.victim() if self._leaves and not low else None
            if low or (medium and (block is None or self._medium_goes_before(block))):
                self._evict_entry(low or medium)
            elif block is None and high:
                self._evict_entry(high)
            elif block is not None or self._pinned_leaves:
                self.evictions += 1
                self._uncache(next(iter(self._pinned_leaves)) if block is None else block)
            else:
                group, entry = next(iter(pinned))
                group.drop(entry)

    def _medium_goes_before(self, block: int) -> bool:
        oldest = next(iter(self.queues[RetentionPriority.MEDIUM].values()))
        return self.clock - oldest >= _MEDIUM_LIFETIME * (self.clock - self._last_used[block])

    def _evict_entry(self, queue: dict[tuple[LayerGroup, int], int]) -> None:
        group, entry = oldest = next(iter(queue))
        if group.is_pinned(entry):
            self.queues[RetentionPriority.PINNED][oldest] = queue.pop(oldest)
        else:
            group.drop(entry)

    def _match_blocks(self, chain: Chain, limit: int) -> Hit:
        blocks = self.index.blocks(chain.labels(self.cached_blocks(chain, limit)))
        partial_block, tokens = self.index.nearest(chain.label(len(blocks), limit))
        tokens += len(blocks) * chain.block_size
        return Hit(tokens, blocks, partial_block, tokens)

    def _cache(self, block: int, label: bytes, parent: int) -> None:
        if self.changes is not None:
            self.changes.append(BlockChange(label, True))
        self.index.add(label, block)
        self._parents[block] = parent
        if parent != ROOT:
            self._children[parent] += 1

    def _uncache(self, block: int, replaced: bool = False) -> None:
        self._protect(block)
        label = self.index.remove(block)
        if self.changes is not None:
            self.changes.append(BlockChange(label, False))
        self._policy.forget(block)
        for group in self._groups:
            group.uncached(block, label, replaced)
        if block not in self._refs:
            self._free_block(block)
        if (parent := self._parents[block]) != ROOT:
            self._children[parent] -= 1
            self._expose_if_leaf(parent)

    def _release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if others := self._refs.pop(block) - 1:
                self._refs[block] = others
            elif block not in self.index:
                self._free_block(block)
            elif not self._children[block]:
                self._expose_if_leaf(block)

    def _free_block(self, block: int) -> None:
        self._free.append(block)
        self.free_bytes += self._block_bytes
        self.slots.remove_block(block)
        for group in self._groups:
            group.freed(block)

    def _expose_if_leaf(self, block: int) -> None:
        """Make it a candidate for eviction, if it is idle and has no children."""
        label = self.index.label(block)
        if label is None or self._children[block] or block in self._refs:
            return
        if label in self.pins:
            self._pinned_leaves[block] = None
        else:
            self._leaves.add(block)
            self._policy.add(block)

    def _protect(self, block: int) -> None:
        """Take it off the candidates for eviction, if it is one."""
        if block in self._leaves:
            self._leaves.remove(block)
            self._policy.remove(block)
        else:
            self._pinned_leaves.pop(block, None)
