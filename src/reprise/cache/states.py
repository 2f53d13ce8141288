"""Recurrent layers. Their state cannot be wound back, so a hit must end at a saved one."""

import itertools
from bisect import insort
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from reprise.cache.chain import Chain
from reprise.cache.changes import StateChange
from reprise.cache.group import LayerGroup
from reprise.cache.labels import key_of, parent_of, prefixes_of
from reprise.cache.resume import StateRule
from reprise.cache.sequence import BaseSequence, Hit, RetentionPriority
from reprise.cache.slots import Slot

if TYPE_CHECKING:
    from reprise.cache.pool import BlockPool

_ROOMY = 8  # States. A pool with room for so many more may evict something for a draft.


class StatePlan(NamedTuple):
    """Which state a span starts from, if any, and at which positions it saves new ones."""

    source: int | None
    saves: tuple[tuple[int, int], ...]  # (position, slot), in order. The last ends the span.


@dataclass(slots=True)
class _Checkpoint:
    """A state that any sequence with this prefix can resume from."""

    name: bytes  # The key of the whole blocks before it, and the tokens after them.
    priority: RetentionPriority
    hits: int = 0


@dataclass(slots=True)
class _Running:
    state: int  # The sequence's own, which each span overwrites.
    resumed_from: int | None  # A checkpoint, which it holds until its first span is done.
    prompt_length: int
    span: range = range(0)  # The last that was planned. Its own state is at the end of that.
    # The checkpoints that this span will write, by position.
    planned: dict[int, tuple[int, RetentionPriority]] = field(default_factory=dict)
    way_back: tuple[int, int] | None = None  # Where a draft starts, and the state from before it.
    last_in_reply: int = 0  # The position of its latest checkpoint after the prompt.


class StateGroup(LayerGroup):
    """An entry is one state. A checkpoint lasts no longer than the blocks of its tokens."""

    def __init__(self, pool: "BlockPool", block_size: int, tiered: bool) -> None:
        """Tiers store only the checkpoints that end a block, so if `tiered` it adds such ones."""
        super().__init__(pool, len(pool.layout.slots(pool.capacity)) - 1, pool.layout.state)
        self.sequence_bytes = self.entry_bytes
        self._pinned_ends: Counter[bytes] = Counter()  # The keys of each pin's last two blocks.
        self._rule = StateRule(block_size)
        self._tiered = tiered
        self._ids = itertools.count()
        self._by_name: dict[bytes, int] = {}
        self._checkpoints: dict[int, _Checkpoint] = {}
        self._after: Counter[bytes] = Counter()  # How many names start with each key.
        self._running: dict[BaseSequence, _Running] = {}

    def last_resumable(self, chain: Chain, hit: Hit) -> int:
        return next(self._checkpoints_within(chain, hit.tokens), (0,))[0]

    def needs(self, chain: Chain, hit: Hit) -> Sequence[int]:
        return [] if (state := self._at(chain, hit.tokens)) is None else [state]

    def start(self, sequence: BaseSequence, held: Sequence[int]) -> None:
        if held and (checkpoint := self._checkpoints.get(held[0])):
            checkpoint.priority, checkpoint.hits = RetentionPriority.HIGH, checkpoint.hits + 1
        # Those that it has passed were for its earlier turns, unless many have resumed there.
        passed = self._checkpoints_within(sequence.chain, sequence.computed - 1)
        self._demote(state for _, state in passed if self._checkpoints[state].hits < 2)
        source = held[0] if held else None
        self._running[sequence] = _Running(self._new_state(), source, len(sequence.chain.tokens))

    def plan(self, sequence: BaseSequence, start: int, stop: int) -> None:
        """Find room, where there is any, for the checkpoints that a span should write."""
        running = self._running[sequence]
        running.span = range(start, stop)
        for position, priority in sorted(self._wanted(sequence, start, stop).items()):
            is_drafted = position > len(sequence.chain.tokens)
            is_new = is_drafted or (position and self._at(sequence.chain, position) is None)
            room = self._pool.available_bytes if sequence.may_evict else self._pool.free_bytes
            if is_new and room >= self.entry_bytes:
                running.planned[position] = self._new_state(), priority

    def keep_way_back(self, sequence: BaseSequence) -> bool:
        """Find room to save the state before a draft, unless that would cost much of the cache."""
        pool, size = self._pool, self.entry_bytes
        if has_room := pool.free_bytes >= size or pool.available_bytes >= _ROOMY * size:
            self._running[sequence].way_back = len(sequence.chain.tokens), self._new_state()
        return has_room

    def rewind(self, sequence: BaseSequence) -> int:
        """Go back to before the draft. Its right tokens are then computed once more."""
        running = self._running[sequence]
        assert running.way_back
        position, state = running.way_back
        running.way_back, running.state = (position, running.state), state
        running.span = range(running.span.start, position)
        for later in [own for own in running.planned if own > position]:
            self._let_go(running.planned.pop(later)[0])
        return position

    def state_plan(self, sequence: BaseSequence) -> StatePlan:
        running = self._running[sequence]
        source = running.state if running.resumed_from is None else running.resumed_from
        saves = [(position, state) for position, (state, _) in running.planned.items()]
        if running.way_back:
            insort(saves, running.way_back)
        saves.append((running.span.stop, running.state))
        return StatePlan(
            self._slot(source).number if running.span.start else None,
            tuple((position, self._slot(state).number) for position, state in saves),
        )

    def own_slot(self, sequence: BaseSequence) -> Slot:
        return self._slot(self._running[sequence].state)

    def at_block_ends(self, chain: Chain, first: int, last: int) -> Iterator[tuple[int, Slot]]:
        for blocks in range(last, first - 1, -1):
            if (state := self._by_name.get(chain.key(blocks))) is not None:
                yield blocks, self._slot(state)

    def advance(self, sequence: BaseSequence, restored: bool) -> None:
        running, stop = self._running[sequence], sequence.computed
        self._release_spares(running)
        if restored:  # The tier's state went into the sequence's own, so save it in the pool too.
            running.span, sequence.kept_points[stop] = range(stop), RetentionPriority.HIGH
        # A checkpoint is of use only if its tokens can be found, even in a block that is not full.
        last = max(running.planned, default=0)
        if sequence.writes_cache and last > stop - stop % self._rule.block_size:
            self._pool.publish(sequence, last - 1, stop)
        while running.planned:
            position, (state, priority) = running.planned.popitem()
            self._save(state, sequence, position, priority)
            self._let_go(state)
            if position > running.prompt_length:
                self._supersede(sequence.chain, running.last_in_reply)
                running.last_in_reply = position

    def finish(self, sequence: BaseSequence) -> None:
        running = self._running.pop(sequence)
        self._release_spares(running)
        # A span that failed has moved the state past what counts as computed.
        if sequence.computed == running.span.stop > 0:
            self._save(running.state, sequence, sequence.computed, RetentionPriority.HIGH)
        for state in (running.state, *(state for state, _ in running.planned.values())):
            self._let_go(state)

    def uncached(self, block: int, label: bytes, replaced: bool) -> None:
        """Forget the checkpoints at its end, and those within it that no sibling shares."""
        names = [key_of(label)]
        if not replaced and parent_of(label) in self._after:
            within = (name for name in prefixes_of(label) if name in self._by_name)
            names += (name for name in within if self._pool.index.relatives(name)[0] is None)
        for name in names:
            if name in self._by_name:
                self._forget(self._by_name[name])

    def pin(self, labels: Sequence[bytes], change: int) -> None:
        self._pinned_ends += Counter(dict.fromkeys(map(key_of, labels[-2:]), change))

    def is_pinned(self, entry: int) -> bool:
        return self._checkpoints[entry].name in self._pinned_ends

    def drop(self, entry: int) -> None:
        super().drop(entry)
        self._unname(entry)

    def _at(self, chain: Chain, position: int) -> int | None:
        return self._by_name.get(chain.label(position // chain.block_size, position))

    def _slot(self, state: int) -> Slot:
        return self._pool.slots.find(self.number, state)

    def _checkpoints_within(self, chain: Chain, limit: int) -> Iterator[tuple[int, int]]:
        """The position and state of each in the chain's first `limit` tokens, last first."""

        def has(depth: int) -> bool:
            return chain.key(depth + 1) in self._after

        while limit > 0:
            position = self._rule.last_resumable(limit, has)
            if (state := self._at(chain, position)) is not None:
                yield position, state
            limit = position - 1

    def _wanted(
        self, sequence: BaseSequence, start: int, stop: int
    ) -> dict[int, RetentionPriority]:
        size, points, medium = self._rule.block_size, sequence.kept_points, RetentionPriority.MEDIUM
        prompt_length = self._running[sequence].prompt_length
        if not sequence.writes_cache:
            return {}
        if start > prompt_length:  # The tiers get the end of the reply's last whole block.
            end = stop - stop % size
            return {end: medium} if self._tiered and end > start else {}
        if self._tiered:
            high = (point for point, priority in points.items() if priority > medium)
            points = {point - point % size: medium for point in high} | points
            points.setdefault(stop - stop % size if stop >= prompt_length else 0, medium)
        return {point: priority for point, priority in points.items() if start <= point <= stop}

    def _new_state(self) -> int:
        self._pool.make_room(self.entry_bytes)
        self._add(state := next(self._ids))
        self._pool.slots.add(self.number, state)
        return state

    def _save(
        self, state: int, sequence: BaseSequence, position: int, priority: RetentionPriority
    ) -> None:
        """Make a held state a checkpoint. The tokens before it must be published."""
        chain = sequence.chain
        name = chain.label(position // chain.block_size, position)
        if sequence.writes_cache and name not in self._by_name:
            self._by_name[name], self._checkpoints[state] = state, _Checkpoint(name, priority)
            self._count(parent_of(name), +1)

    def _release_spares(self, running: _Running) -> None:
        """The states that it has held for one span alone."""
        if running.resumed_from is not None:
            self._let_go(running.resumed_from)
        if running.way_back:
            self._let_go(running.way_back[1])
        running.resumed_from = running.way_back = None

    def _let_go(self, state: int) -> None:
        checkpoint = self._checkpoints.get(state)
        self._release(state, checkpoint.priority if checkpoint else RetentionPriority.LOW)
        if not checkpoint and state not in self.refs:
            self.drop(state)

    def _supersede(self, chain: Chain, position: int) -> None:
        """Forget a checkpoint that a later one has made needless, unless somebody has used it."""
        state = self._at(chain, position)
        if state is not None and not self._checkpoints[state].hits and not self.is_pinned(state):
            self._forget(state)

    def _forget(self, state: int) -> None:
        if state in self.refs:
            self._unname(state)
        else:
            self.drop(state)

    def _unname(self, state: int) -> None:
        if checkpoint := self._checkpoints.pop(state, None):
            del self._by_name[checkpoint.name]
            self._count(parent_of(checkpoint.name), -1)

    def _count(self, key: bytes, change: int) -> None:
        before = self._after.pop(key, 0)
        if before + change:
            self._after[key] = before + change
        if not before or not before + change:
            self._pool.record(StateChange(key, saved=not before))
