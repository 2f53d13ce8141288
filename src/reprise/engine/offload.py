"""Moving a sequence's blocks to and from the tiers, while the engine goes on."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from reprise.backends.base import Bytes, Export, Runner
from reprise.cache.chain import Chain
from reprise.cache.pool import BlockPool
from reprise.cache.slots import Slot
from reprise.engine.request import Request
from reprise.engine.retention import RetentionManager
from reprise.engine.sequence import Sequence
from reprise.tiers.stack import Tiers
from reprise.tiers.store import state_of
from reprise.tiers.tier import READ_BLOCKS

STALL_SECONDS = 5  # A fetch that makes no progress for so long is given up.
_SAVE_BLOCKS = 16  # Fewer new blocks are not worth a write.


class Fetch:
    """Reads blocks straight into an admitted sequence's slots, and then any state after them."""

    def __init__(self, request: Request, sequence: Sequence, runner: Runner) -> None:
        self.first = self.stop = sequence.computed // sequence.chain.block_size
        self.end = sequence.tier_tokens // sequence.chain.block_size
        self.sources: list[str] = []  # The tier of each block that has arrived.
        self.deadline = time.monotonic() + STALL_SECONDS
        self.has_state = False
        # The engine's thread changes the next three, under the lock.
        self.lock = threading.Lock()
        self.cancelled = False
        self.block_slots: dict[int, tuple[Slot, ...]] = {}  # By depth.
        self.state_slots: list[Slot] = []
        self._chain, self._found, self._runner = request.chain, request.found, runner

    def locate(self, sequence: Sequence, pool: BlockPool) -> None:
        depths = range(self.stop, self.end)
        self.block_slots = {depth: pool.slots.of_block(sequence.table[depth]) for depth in depths}
        self.state_slots = pool.own_slots(sequence)

    def run(self) -> None:
        self._read_blocks()
        if self.state_slots and self.stop == self.end:
            self._read_state()

    def _read_state(self) -> None:
        found = self._found.keys
        key, label = state_of(self._chain.key(self.stop))
        for tier in (tier for tier, held in found.items() if key in held):
            for state in tier.read(self._found.realm, [key], [label]):
                with self.lock:
                    if not self.cancelled:
                        self._runner.restore(self.state_slots, state)
                        self.has_state = True
                return
            found[tier].discard(key)

    def _read_blocks(self) -> None:
        chain, found = self._chain, self._found.keys
        keys, labels = chain.keys(self.end), chain.labels(self.end)
        while self.stop < self.end and not self.cancelled:
            start = self.stop
            tier = next((tier for tier, held in found.items() if keys[start] in held), None)
            if tier is None:
                return
            with closing(tier.read(self._found.realm, keys[start:], labels[start:])) as blocks:
                for kv in blocks:
                    with self.lock:
                        if self.cancelled:
                            return
                        self._runner.restore(self.block_slots[self.stop], kv)
                        self.sources.append(tier.name)
                        self.stop += 1
            if self.stop < min(start + READ_BLOCKS, self.end):
                # The tier has failed here, so the rest no longer counts as stored in it.
                found[tier].difference_update(keys[self.stop :])
            self.deadline = time.monotonic() + STALL_SECONDS


class Offload:
    """For the engine's thread."""

    def __init__(
        self, tiers: Tiers, runner: Runner, retention: RetentionManager, pool: BlockPool
    ) -> None:
        self._pool = pool
        self._tiers = tiers
        self._retention = retention
        self._runner = runner
        self._readers = ThreadPoolExecutor(4, "tier-reader")
        self._fetches: dict[Sequence, tuple[Fetch, Future[None]]] = {}

    def fetch(self, request: Request, sequence: Sequence) -> None:
        fetch = Fetch(request, sequence, self._runner)
        fetch.locate(sequence, self._pool)
        self._fetches[sequence] = fetch, self._readers.submit(fetch.run)

    def cancel(self, sequence: Sequence) -> None:
        """From now on, nothing is written to the sequence's slots."""
        if sequence in self._fetches:
            fetch, _ = self._fetches.pop(sequence)
            with fetch.lock:
                fetch.cancelled = True

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Hold the fetches still during copies, which may move what they are filling."""
        with ExitStack() as locks:
            for sequence, (fetch, _) in self._fetches.items():
                locks.enter_context(fetch.lock)
                fetch.locate(sequence, self._pool)
            yield

    def arrivals(self) -> list[tuple[Sequence, int, Counter[str]]]:
        """The fetches that are over: how far each sequence has got, and its new tokens by tier."""
        over, now = [], time.monotonic()
        for sequence, (fetch, future) in list(self._fetches.items()):
            if future.done() or now > fetch.deadline:
                self.cancel(sequence)
                reached, tokens = sequence.computed, Counter[str]()
                # Blocks are of no use without the state after them, where there is one.
                sources = fetch.sources if fetch.has_state or not fetch.state_slots else ()
                for block, source in enumerate(sources, start=fetch.first + 1):
                    tokens[source] += block * sequence.chain.block_size - reached
                    reached = block * sequence.chain.block_size
                over.append((sequence, reached, tokens))
        return over

    def wait(self) -> None:
        """Wait briefly for a fetch to end, when there is nothing else to do."""
        wait([future for _, future in self._fetches.values()], 0.01, FIRST_COMPLETED)

    def save(self, request: Request, sequence: Sequence, *, now: bool = False) -> None:
        """Hand the tiers what they lack of the sequence: `now`, or once that is worth a write."""
        if not sequence.writes_cache:
            return
        size, before = sequence.chain.block_size, sequence.offloaded_blocks
        blocks, hit = sequence.computed // size, (sequence.cached_tokens or 0) // size
        # A long prompt has more states than the pool or a backlog holds, so each is saved at once.
        eager = not self._pool.layout.can_rewind and sequence.computed < len(request.chain.tokens)
        if blocks - before >= (1 if now or eager else _SAVE_BLOCKS):
            depths, export = range(before, blocks), partial(self._export, sequence)
            saved = {t: t.save(request.found, sequence.chain, depths, export) for t in self._tiers}
            sequence.offloaded_blocks = min(new.stop for new in saved.values())
            for tier in self._tiers.persistent:
                self._retention.pin_saved(tier, sequence.chain, saved[tier])
        if now or eager:
            first = hit if now else max(hit, before)
            self._save_states(
                request, sequence.chain, first, min(blocks, sequence.offloaded_blocks)
            )

    def _save_states(self, request: Request, chain: Chain, first: int, last: int) -> None:
        for blocks, slot in self._pool.checkpoints(chain, first, last):
            export = partial(self._runner.export, [slot])
            for tier in self._tiers.persistent:
                if tier.save_state(request.found, chain.keys(blocks), export):
                    self._retention.pin_saved(tier, chain, range(blocks - 1, blocks + 1))

    def _export(self, sequence: Sequence, depth: int, into: Bytes | None) -> Export | None:
        slots = self._pool.slots.of_block(sequence.table[depth])
        return self._runner.export(slots, into) if slots else None
