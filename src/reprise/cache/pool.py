"""The KV cache's bookkeeping: who uses each block, what it holds, and what is evicted next."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise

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

    A long prompt has thousands of blocks, so they are allocated, cached and evicted in *runs*, in
    which each block is the only child of the one before.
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
        self.in_use = 0  # Blocks.
        self.evictions = 0
        self.changes: list[Change] | None = None  # Recorded only if somebody has set a list here.
        self.slots = SlotMap(self.layout, capacity)
        self.index = PrefixIndex(whole_only=block_size == 1)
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
        self._free: list[int] = []
        self._leaves: set[int] = set()  # The policy's candidates for eviction.
        self._pinned_leaves: dict[int, None] = {}
        # By block. Ids past the end of these have never been used.
        self._refs: list[int] = []
        self._tenants: list[str] = []
        self._parents: list[int] = []
        self._children: list[int] = []

    @property
    def available_bytes(self) -> int:
        """Those that are free, or that eviction can free."""
        available = self._budget - self.in_use * self._block_bytes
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
        blocks, find = limit // chain.block_size, self.index.get
        if not blocks or find(chain.label(0)) is None:
            return 0
        return bisect_left(chain.labels(blocks), True, key=lambda label: find(label) is None)

    def match(self, chain: Chain, limit: int) -> Hit:
        """The longest prefix of the chain's first `limit` tokens that every group can resume at."""
        hit = longest = self._match_blocks(chain, limit)
        while self._groups or chain.uncut:
            resumable = (group.last_resumable(chain, hit) for group in self._groups)
            position = chain.cut_before(min(resumable, default=hit.tokens))
            if position == hit.tokens:
                break
            hit = self._match_blocks(chain, position)._replace(
                cached_length=chain.cut_before(longest.tokens)
            )
        return hit

    def allocate(self, sequence: BaseSequence, hit: Hit, tokens: int | None = None) -> bool:
        """Give a sequence the hit, and blocks for all its tokens or so many, if there is room."""
        chain, refs = sequence.chain, self._refs
        new_blocks = -(-(tokens or len(chain.tokens)) // chain.block_size) - len(hit.blocks)
        idle_blocks = len(hit.blocks) - bisect_left(hit.blocks, True, key=lambda b: not refs[b])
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
            refs[block] += 1
        self.in_use += idle_blocks
        if hit.blocks:
            self._protect(hit.blocks[-1])
        sequence.table.fromlist(list(hit.blocks))
        if new_blocks and hit.partial_block is not None:
            self._append_copy(sequence, hit.partial_block)
            new_blocks -= 1
        self.append_blocks(sequence, new_blocks)
        sequence.computed, sequence.kept_points = hit.tokens, dict(sequence.resume_points)
        if hit.cached_length >= hit.tokens + FORK_MARGIN:
            sequence.keep_fork(hit.cached_length)
        for group, entries in needs.items():
            group.start(sequence, entries)
        return True

    def append_blocks(self, sequence: BaseSequence, count: int = 1) -> None:
        """Add empty blocks to the sequence's table. They must be available."""
        self.slots.add_blocks(self._take_blocks(sequence, count))

    def plan(self, spans: Sequence[tuple[BaseSequence, int, int, int]]) -> None:
        """The next step will compute each of these sequences from a start to a stop."""
        for group in self._groups:
            for sequence, start, stop, _ in spans:
                group.plan(sequence, start, stop)

    def prepare_draft(self, sequence: BaseSequence) -> bool:
        """Whether the next span may go past the sequence's tokens. If so, it can be rewound."""
        return not self._states or self._states.keep_way_back(sequence)

    def rewind(self, sequence: BaseSequence, position: int) -> int:
        """The planned span is void from here on. Returns how far the sequence is then computed."""
        return self._states.rewind(sequence) if self._states else position

    def make_room_instead_of(self, old: Chain, new: Chain, hit: Hit, least: int) -> int:
        """Evict only the end of an old chain, and say how many of a new one's tokens then fit.

        If that could not be `least` more than its hit, nothing is evicted.
        """
        size, reserved = new.block_size, sum(group.sequence_bytes for group in self._groups)

        def fitting(nbytes: int) -> int:
            blocks = len(hit.blocks) + (nbytes - reserved) // self._whole_bytes
            return min(len(new.tokens), blocks * size - 1)

        _, blocks, last, _ = self._match_blocks(old, len(old.tokens) - 1)
        end = [*blocks, *([] if last is None else [last])][
            new.common(old, len(new.tokens)) // size :
        ]
        idle = [end[-1], *self._next_leaves(end[-1])] if end and end[-1] in self._leaves else []
        spare = [block for block in idle[: len(end)] if block != hit.partial_block]
        if fitting(self.free_bytes + len(spare) * self._block_bytes) >= hit.tokens + least:
            for block in spare:
                if fitting(self.free_bytes) < len(new.tokens) and block in self._leaves:
                    self._evict([block])
        return fitting(self.free_bytes)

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
        end = -(-stop // size)
        for number in range(start // size, end):
            own = table[number]
            longer, shorter = self.index.relatives(chain.label(number, stop))
            if longer is None:
                if shorter is not None:
                    self._uncache([shorter], replaced=True)
                # A new block has no children, so all that follow it are new too.
                parent = table[number - 1] if number else ROOT
                self._cache(table[number:end].tolist(), chain.labels_from(number, stop), parent)
                return
            if longer != own:
                full = (number + 1) * size <= stop
                if (last or full) and all(group.merge(own, longer, full) for group in self._groups):
                    self._protect(longer)
                    self.in_use += not self._refs[longer]
                    self._refs[longer] += 1
                    self._release([own])
                    table[number] = longer

    def free(self, sequence: BaseSequence) -> None:
        """Take back all that a sequence holds. What it has published stays cached."""
        table = sequence.table.tolist()
        for group in self._groups:
            group.finish(sequence)
        if self._groups:
            self._last_used.update(dict.fromkeys(table, self.clock))
        cached = bisect_left(table, True, key=lambda block: not self.index.label(block))
        self._policy.use(table[:cached], self.index.label)
        self._release(table)
        self.clock += 1
        del sequence.table[:]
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
                self._uncache([block])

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
            elif block is not None:
                self._evict(self._victims(block, nbytes - self.free_bytes))
            elif self._pinned_leaves:
                self._evict([next(iter(self._pinned_leaves))])
            else:
                group, entry = next(iter(pinned))
                group.drop(entry)

    def _append_copy(self, sequence: BaseSequence, original: int) -> None:
        # The original is not held, so that a hit needs no more room than a miss.
        old_slots = self.slots.of_block(original)
        (block,) = self._take_blocks(sequence, 1)
        self.slots.add_copy(block, original, old_slots)

    def _take_blocks(self, sequence: BaseSequence, count: int) -> list[int]:
        """Give a sequence so many more blocks, which have no slots yet."""
        self.make_room(count * self._whole_bytes)
        free, tenants, refs = self._free, self._tenants, self._refs
        staying = max(0, len(free) - count)
        blocks = [*self._new_ids(count - len(free)), *free[staying:]]
        del free[staying:]
        for block in blocks:
            tenants[block], refs[block] = sequence.tenant, 1
        self.in_use += count
        sequence.table.fromlist(blocks)
        self.free_bytes -= count * self._block_bytes
        for group in self._groups:
            for block in blocks:
                group.allocated(block)
        return blocks

    def _new_ids(self, count: int) -> Sequence[int]:
        if count <= 0:
            return ()
        self._refs += [0] * count
        self._tenants += [""] * count
        self._parents += [ROOT] * count
        self._children += [0] * count
        self.index.grow(count)
        self._policy.grow(count)
        return range(len(self._refs) - count, len(self._refs))

    def _victims(self, leaf: int, nbytes: int) -> list[int]:
        """The run that ends in the policy's victim, as far as it would go next to free so much."""
        if self._groups:  # Entries go with a block, so there is no telling how much that frees.
            return [leaf]
        ancestors = islice(self._next_leaves(leaf), (nbytes - 1) // self._block_bytes)
        return [*reversed(self._policy.next_victims(leaf, ancestors)), leaf]

    def _next_leaves(self, block: int) -> Iterator[int]:
        """The ancestors that become candidates one by one, if each is evicted in its turn."""
        parents, children, refs, pins = self._parents, self._children, self._refs, self.pins
        while (block := parents[block]) != ROOT and children[block] == 1 and not refs[block]:
            if pins and self.index[block] in pins:
                return
            yield block

    def _evict(self, run: list[int]) -> None:
        self.evictions += len(run)
        self._uncache(run)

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

    def _cache(self, run: list[int], labels: list[bytes], parent: int) -> None:
        if self.changes is not None:
            self.changes += (BlockChange(label, True) for label in labels)
        self.index.add(run, labels)
        parents, children = self._parents, self._children
        parents[run[0]] = parent
        if parent != ROOT:
            children[parent] += 1
        for before, block in pairwise(run):
            parents[block], children[before] = before, 1

    def _uncache(self, run: list[int], replaced: bool = False) -> None:
        """Only a run of one block may be in use."""
        leaf, children = run[-1], self._children
        self._protect(leaf)
        # Children go before their parents.
        blocks, labels = run[::-1], self.index.remove(run)[::-1]
        if self.changes is not None:
            self.changes += (BlockChange(label, False) for label in labels)
        self._policy.forget(blocks)
        for group in self._groups:
            for block, label in zip(blocks, labels, strict=True):
                group.uncached(block, label, replaced)
        if not self._refs[leaf]:
            self._free_blocks(blocks)
        for block in run[:-1]:
            children[block] = 0
        if (parent := self._parents[run[0]]) != ROOT:
            children[parent] -= 1
            self._expose_if_leaf(parent)

    def _release(self, blocks: list[int]) -> None:
        refs, children, shared = self._refs, self._children, 0
        for block in blocks:
            refs[block] -= 1
            if refs[block]:
                shared += 1
            elif children[block]:
                continue
            elif self.index.label(block):
                self._expose_if_leaf(block)
            else:
                self._free_blocks([block])
        self.in_use -= len(blocks) - shared

    def _free_blocks(self, blocks: list[int]) -> None:
        self._free += blocks
        self.free_bytes += len(blocks) * self._block_bytes
        self.slots.remove_blocks(blocks)
        for group in self._groups:
            for block in blocks:
                group.freed(block)

    def _expose_if_leaf(self, block: int) -> None:
        """Make it a candidate for eviction, if it is idle and has no children."""
        label = self.index.label(block)
        if not label or self._children[block] or self._refs[block]:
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
