"""Moving a sequence's blocks to and from the tiers, while the engine goes on."""

import threading
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial

from reprise.backends.base import Bytes, Export, Runner
from reprise.engine.keeper import Keeper
from reprise.engine.request import Request
from reprise.engine.sequence import Sequence
from reprise.tiers.stack import Tiers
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
        self._table = sequence.table[: sequence.stored // size]
        self._runner = runner
        self._writing = threading.Lock()
        self._cancelled = False

    def cancel(self) -> None:
        """From now on, no block is written."""
        with self._writing:
            self._cancelled = True

    def run(self) -> None:
        request, end = self._request, len(self._table)
        keys, labels = request.chain.keys(end), request.chain.labels(end)
        while self.stop < end and not self._cancelled:
            start, stop = self.stop, self.stop + READ_BLOCKS
            tier = next((t for t, held in request.found.keys.items() if keys[start] in held), None)
            if tier is None:
                return
            with closing(tier.read(request.terms.realm, keys[start:], labels[start:])) as blocks:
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
    def __init__(self, tiers: Tiers, runner: Runner, keeper: Keeper) -> None:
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
                for block, source in enumerate(fetch.sources, start=fetch.first + 1):
                    tokens[source] += block * sequence.chain.block_size - reached
                    reached = block * sequence.chain.block_size
                over.append((sequence, reached, tokens))
        return over

    def wait(self) -> None:
        """For a moment, when there is nothing else to do."""
        wait([future for _, future in self._fetches.values()], 0.01, FIRST_COMPLETED)

    def save(self, request: Request, sequence: Sequence, *, now: bool = False) -> None:
        """Hand the tiers what they lack of the sequence: `now`, or once that is worth a write."""
        blocks = sequence.computed // sequence.chain.block_size
        if not sequence.writes_cache or blocks - sequence.saved < (1 if now else _SAVE_BLOCKS):
            return
        sequence.saved = min(map(partial(self._save_to, request, sequence, blocks), self._tiers))

    def _save_to(self, request: Request, sequence: Sequence, blocks: int, tier: Tier) -> int:
        """Returns how far it got."""

        def export(depth: int, into: Bytes | None) -> Export:
            return self._runner.export(sequence.table[depth], into)

        chain, depths, found = sequence.chain, range(sequence.saved, blocks), request.found
        offer = Offer(request.terms.realm, chain, depths, found.keys[tier], found.time, export)
        reached, first_new = tier.save(offer)
        if first_new is not None:
            self._keeper.protect(tier, chain, range(first_new, reached))
        return reached
