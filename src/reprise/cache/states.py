"""Recurrent layers. Their state cannot be wound back, so a hit ends where one was saved."""

from collections import Counter
from collections.abc import Iterator, Mapping, MutableSequence, Sequence
from dataclasses import dataclass

from reprise.cache.chain import Chain
from reprise.cache.changes import StateChange
from reprise.cache.eviction import Policy
from reprise.cache.hybrid import HybridPool
from reprise.cache.labels import key_of, parent_of, prefixes_of
from reprise.cache.layout import Layout
from reprise.cache.lease import Hit, Lease, Route, Worth


@dataclass(slots=True)
class _Saved:
    # The key of the whole blocks before it, and the tokens after them.
    name: bytes
    pin_label: bytes | None  # Of the block that it ends, if it ends one.
    worth: Worth
    hits: int = 0


class StatePool(HybridPool):
    """An extra is a slot that holds a state. A saved one lasts no longer than its tokens' keys."""

    can_rewind = False

    def __init__(
        self, capacity: int, policy: Policy | None, layout: Layout, block_size: int, tiered: bool
    ) -> None:
        """Tiers take only states that end a block."""
        super().__init__(capacity, policy, layout)
        self.tiered = tiered
        self.pin_overhead = -(-2 * layout.state // layout.whole)
        self._size = block_size
        self._free_slots: list[int] = []
        self._slot_of: dict[bytes, int] = {}
        self._saved: dict[int, _Saved] = {}
        self._after: Counter[bytes] = Counter()  # How many names start with each key.
        self._pin_ends: Counter[bytes] = Counter()

    def saved(self, chain: Chain, limit: int) -> Iterator[tuple[int, int]]:
        """The position and slot of each state in the chain's first `limit` tokens, last first."""
        size = self._size
        for depth in range(limit // size, -1, -1):
            if chain.key(depth) in self._after:
                for position in range(min(limit, (depth + 1) * size - 1), depth * size - 1, -1):
                    if (slot := self.slot_at(chain, position)) is not None:
                        yield position, slot

    def slot_at(self, chain: Chain, position: int) -> int | None:
        return self._slot_of.get(chain.label(position // self._size, position))

    def block_states(self, chain: Chain, start: int, stop: int) -> Iterator[tuple[int, int]]:
        for blocks in range(stop, start - 1, -1):
            if (slot := self._slot_of.get(chain.key(blocks))) is not None:
                yield blocks, slot

    def match(self, chain: Chain, limit: int) -> Hit:
        reach = super().match(chain, limit).tokens
        position, slot = next(self.saved(chain, reach), (0, None))
        hit = super().match(chain, position)
        return Hit(hit.tokens, hit.blocks, hit.donor, reach, slot)

    def claim(self, hit: Hit, blocks: int, tenant: str) -> list[int] | None:
        unheld = hit.state is not None and hit.state not in self._holds
        if not self._fits(hit, blocks, 1 + unheld):  # The sequence needs a state of its own too.
            return None
        if hit.state is not None:
            self.hold(hit.state)
            saved = self._saved[hit.state]
            saved.worth, saved.hits = Worth.LASTING, saved.hits + 1
        return self._take(hit, blocks, tenant)

    def lease(
        self,
        chain: Chain,
        table: MutableSequence[int],
        hit: Hit,
        resume_points: Mapping[int, Worth],
    ) -> "StateLease":
        # Those that it has passed were for its earlier turns, unless many have resumed there.
        passed = (slot for _, slot in self.saved(chain, hit.tokens - 1))
        self.demote(slot for slot in passed if self._saved[slot].hits < 2)
        return StateLease(self, chain, table, hit, resume_points)

    def pin(self, labels: Sequence[bytes], change: int) -> None:
        """A pin keeps the states at the ends of its last two blocks."""
        super().pin(labels, change)
        for label in labels[-2:]:
            self._pin_ends[label] += change
        self._pin_ends = +self._pin_ends

    def new_slot(self) -> int | None:
        """An empty one, held, if there is room."""
        if self._unheld < self.layout.state:
            return None
        self._make_room(self.layout.state)
        self._add(slot := self._free_slots.pop() if self._free_slots else self._extras)
        return slot

    def save(self, slot: int, chain: Chain, position: int, worth: Worth) -> None:
        """Let others resume from a held slot. The tokens before it must be published."""
        depth, offset = divmod(position, self._size)
        name = chain.label(depth, position)
        if name not in self._slot_of:
            self._slot_of[name] = slot
            self._saved[slot] = _Saved(name, None if offset else chain.label(depth - 1), worth)
            self._count(parent_of(name), +1)

    def let_go(self, slot: int) -> None:
        self.unhold(slot, self._saved[slot].worth if slot in self._saved else Worth.SPARE)
        if slot not in self._saved and slot not in self._holds:
            self._drop(slot)

    def retract(self, chain: Chain, position: int) -> None:
        """Drop a state that a later one has made needless, unless somebody has used it."""
        slot = self.slot_at(chain, position)
        if slot is not None and not self._saved[slot].hits and not self._is_pinned(slot):
            self._lose(slot)

    def _lose_block(self, block: int) -> None:
        label = self._index[block]
        super()._lose_block(block)
        names = [key_of(label)]
        if parent_of(label) in self._after:
            starts = (name for name in prefixes_of(label) if name in self._slot_of)
            names += (name for name in starts if self._index.relatives(name)[0] is None)
        for name in names:
            if name in self._slot_of:
                self._lose(self._slot_of[name])

    def _lose(self, slot: int) -> None:
        if slot in self._holds:
            self._forget_name(slot)
        else:
            self._drop(slot)

    def _drop(self, extra: int) -> None:
        super()._drop(extra)
        self._forget_name(extra)
        self._free_slots.append(extra)

    def _forget_name(self, slot: int) -> None:
        if saved := self._saved.pop(slot, None):
            del self._slot_of[saved.name]
            self._count(parent_of(saved.name), -1)

    def _count(self, key: bytes, change: int) -> None:
        before = self._after.pop(key, 0)
        if before + change:
            self._after[key] = before + change
        if not before or not before + change:
            self._note(StateChange(key, saved=not before))

    def _is_pinned(self, extra: int) -> bool:
        return self._saved[extra].pin_label in self._pin_ends


class StateLease(Lease):
    """Has a slot of its own. It holds the one that it resumes from until its first span is done."""

    slot: int

    def __init__(
        self,
        pool: StatePool,
        chain: Chain,
        table: MutableSequence[int],
        hit: Hit,
        resume_points: Mapping[int, Worth],
    ) -> None:
        super().__init__(chain, table, hit, resume_points)
        own = pool.new_slot()
        assert own is not None
        self.slot, self._source = own, hit.state
        self._pool = pool
        self._position = 0  # Of its own state, once the planned span is done.
        self._planned: dict[int, tuple[int, Worth]] = {}  # Slots to be saved, by position.
        self._prompt, self._rolling = len(chain.tokens), 0

    def route(self, start: int, stop: int, writes_cache: bool) -> Route:
        for position, worth in sorted(self._wanted(start, stop).items()) if writes_cache else ():
            is_new = position and self._pool.slot_at(self.chain, position) is None
            if is_new and (slot := self._pool.new_slot()) is not None:
                self._planned[position] = slot, worth
        source = self.slot if self._position else self._source
        self._position = stop
        legs = ((position, slot) for position, (slot, _) in self._planned.items())
        return Route(source, (*legs, (stop, self.slot)))

    def restored(self, stop: int) -> None:
        """Its own slot has the state."""
        self._position, self.resume_points[stop] = stop, Worth.LASTING
        self._leave_source()

    def computed(self, start: int, stop: int, writes_cache: bool) -> None:
        pool, size = self._pool, self.chain.block_size
        self._leave_source()
        if writes_cache and (last := max(self._planned, default=0)) > stop - stop % size:
            pool.publish(self.chain, self.table, last - 1, stop)
        while self._planned:
            position, (slot, worth) = self._planned.popitem()
            if writes_cache:
                pool.save(slot, self.chain, position, worth)
            pool.let_go(slot)
            if position > self._prompt:
                pool.retract(self.chain, self._rolling)
                self._rolling = position

    def end(self, computed: int, writes_cache: bool) -> None:
        self._leave_source()
        # A span that failed has moved the state past what counts as computed.
        if writes_cache and computed == self._position > 0:
            self._pool.save(self.slot, self.chain, computed, Worth.LASTING)
        for slot in (self.slot, *(slot for slot, _ in self._planned.values())):
            self._pool.let_go(slot)

    def _wanted(self, start: int, stop: int) -> dict[int, Worth]:
        size, points = self.chain.block_size, self.resume_points
        if start > self._prompt:
            # The tiers get the end of the reply's last whole block.
            return {stop: Worth.LIKELY} if self._pool.tiered and not stop % size else {}
        if self._pool.tiered:
            lasting = (position for position, worth in points.items() if worth is Worth.LASTING)
            points = {position - position % size: Worth.LIKELY for position in lasting} | points
            points.setdefault(stop - stop % size if stop >= self._prompt else 0, Worth.LIKELY)
        return {position: worth for position, worth in points.items() if start <= position <= stop}

    def _leave_source(self) -> None:
        if self._source is not None:
            self._pool.let_go(self._source)
        self._source = None
