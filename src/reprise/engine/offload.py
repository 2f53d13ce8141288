"""Moving a sequence's blocks to and from the tiers, while the engine goes on."""

import threading
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial

from reprise.backends.base import Bytes, Export, Runner
from reprise.cache.pool import BlockPool
from reprise.engine.keeper import Keeper
from reprise.engine.request import Request
from reprise.engine.sequence import Sequence
from reprise.tiers.stack import Tiers
from reprise.tiers.store import state_of
from reprise.tiers.tier import READ_BLOCKS, Offer, Tier

PATIENCE_SECONDS = 5  # With a fetch that makes no progress.
_SAVE_BLOCKS = 16


class Fetch:
    """Reads blocks straight into an admitted sequence's table."""

    def __init__(self, request: Request, sequence: Sequence, runner: Runner) -> None:
        size = sequence.chain.block_size
        self.first = self.stop = sequence.computed // size
        self.sources: list[str] = []  # The tier of each block that has arrived.
        self.deadline = time.monotonic() + PATIENCE_SECONDS
        self._request = request
        self._table = sequence.table[: sequence.tier_tokens // size]
        # With recurrent layers, blocks are of no use until the state after them has come too.
        self.awaited_slot = sequence.lease.slot if sequence.lease else None
        self._runner = runner
        self._writing = threading.Lock()
        self._cancelled = False

    def cancel(self) -> None:
        """From now on, no block is written."""
        with self._writing:
            self._cancelled = True

    def run(self) -> None:
        self._read_blocks()
        if self.awaited_slot is not None and self.stop == len(self._table):
            self._read_state(self.awaited_slot)

    def _read_state(self, slot: int) -> None:
        request, extras = self._request, self._runner.extras
        key, label = state_of(request.chain.key(self.stop))
        for tier in (tier for tier, held in request.found.keys.items() if key in held):
            for state in tier.read(request.options.namespace.realm, [key], [label]):
                with self._writing:
                    if extras and not self._cancelled:
                        extras.restore_state(slot, state)
                        self.awaited_slot = None
                return
            request.found.keys[tier].discard(key)

    def _read_blocks(self) -> None:
        request, end = self._request, len(self._table)
        keys, labels = request.chain.keys(end), request.chain.labels(end)
        realm = request.options.namespace.realm
        while self.stop < end and not self._cancelled:
            start, stop = self.stop, self.stop + READ_BLOCKS
            tier = next((t for t, held in request.found.keys.items() if keys[start] in held), None)
            if tier is None:
                return
            with closing(tier.read(realm, keys[start:], labels[start:])) as blocks:
                for kv in blocks:
                    with self._writing:
                        if self._cancelled:
                            return
                        self._runner.restore(self._table[self.stop], kv)
                        self.sources.append(tier.name)
                        self.stop += 1
            if self.stop < min(stop, end):
                # The tier has failed here. What it is not trusted for is stored again.
                request.found.keys[tier].difference_update(keys[self.stop :])
            self.deadline = time.monotonic() + PATIENCE_SECONDS


class Offload:
    def __init__(self, tiers: Tiers, runner: Runner, keeper: Keeper, pool: BlockPool) -> None:
        self._pool = pool
        self._tiers = tiers
        self._keeper = keeper
        self._runner = runner
        self._readers = ThreadPoolExecutor(4, "tier-reader")
        self._fetches: dict[Sequence, tuple[Fetch, Future[None]]] = {}

    def fetch(self, request: Request, sequence: Sequence) -> None:
        fetch = Fetch(request, sequence, self._runner)
        self._fetches[sequence] = fetch, self._readers.submit(fetch.run)

    def cancel(self, sequence: Sequence) -> None:
        if sequence in self._fetches:
            self._fetches.pop(sequence)[0].cancel()

    def arrivals(self) -> list[tuple[Sequence, int, Counter[str]]]:
        """The fetches that are over: how far each sequence has got, and its new tokens by tier."""
        over, now = [], time.monotonic()
        for sequence, (fetch, future) in list(self._fetches.items()):
            if future.done() or now > fetch.deadline:
                self.cancel(sequence)
                reached, tokens = sequence.computed, Counter[str]()
                sources = fetch.sources if fetch.awaited_slot is None else ()
                for block, source in enumerate(sources, start=fetch.first + 1):
                    tokens[source] += block * sequence.chain.block_size - reached
                    reached = block * sequence.chain.block_size
                over.append((sequence, reached, tokens))
        return over

    def wait(self) -> None:
        """For a moment, when there is nothing else to do."""
        wait([future for _, future in self._fetches.values()], 0.01, FIRST_COMPLETED)

    def save(self, request: Request, sequence: Sequence, *, now: bool = False) -> None:
        """Hand the tiers what they lack of the sequence: `now`, or once that is worth a write."""
        if not sequence.writes_cache:
            return
        size, before = sequence.chain.block_size, sequence.offloaded_blocks
        blocks, hit = sequence.computed // size, (sequence.cached_tokens or 0) // size
        # A long prompt has more states than the pool or a backlog holds, so each goes as it comes.
        eager = not self._pool.can_rewind and sequence.computed < len(request.chain.tokens)
        if blocks - before >= (1 if now or eager else _SAVE_BLOCKS):
            save_to = partial(self._save_to, request, sequence, blocks)
            sequence.offloaded_blocks = min(map(save_to, self._tiers))
        if now or eager:
            first = hit if now else max(hit, before)
            self._save_states(request, sequence, first, min(blocks, sequence.offloaded_blocks))

    def _save_states(self, request: Request, sequence: Sequence, first: int, last: int) -> None:
        chain, extras = sequence.chain, self._runner.extras
        for blocks, slot in self._pool.block_states(chain, first, last):
            assert extras
            for tier in self._tiers.stored:
                offer = _offer(request, sequence, tier, range(blocks))
                if tier.save_state(offer, partial(extras.export_state, slot)):
                    self._keeper.protect(tier, chain, range(blocks - 1, blocks + 1))

    def _save_to(self, request: Request, sequence: Sequence, blocks: int, tier: Tier) -> int:
        """Returns how far it got."""

        def export(depth: int, into: Bytes | None) -> Export | None:
            block = sequence.table[depth]
            return None if block in self._pool.bare else self._runner.export(block, into)

        offer = _offer(request, sequence, tier, range(sequence.offloaded_blocks, blocks))
        reached, first_new = tier.save(offer, export)
        if first_new is not None:
            self._keeper.protect(tier, sequence.chain, range(first_new, reached))
        return reached


def _offer(request: Request, sequence: Sequence, tier: Tier, depths: range) -> Offer:
    found, realm = request.found, request.options.namespace.realm
    return Offer(realm, sequence.chain, depths, found.keys[tier], found.time)
