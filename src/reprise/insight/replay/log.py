"""Playing a log to a cache, one request after another."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from reprise.cache.boundaries import Boundaries
from reprise.cache.chain import Chain
from reprise.cache.labels import Namespace
from reprise.cache.layout import Layout
from reprise.cache.pool import BlockPool
from reprise.cache.sequence import BaseSequence, RetentionPriority
from reprise.insight.history import History
from reprise.insight.replay.entries import Entry, Spool
from reprise.insight.replay.loop import Rehearsal

NO_REQUEST = -1
_ENDLESS = 2**40  # Blocks.


@dataclass(frozen=True, kw_only=True)
class CacheSettings:
    block_size: int
    whole_blocks: bool  # As vLLM's is: hits end at a block.
    blocks: int | None  # Unless it never evicts.
    eviction_policy: str
    layout: Layout | None  # Where the model's config says.
    boundaries: Boundaries | None = None  # If it is replayed as a hybrid's.
    step_tokens: int = 512
    tiered: bool = False  # Whole blocks outlast evictions and restarts.

    @property
    def token_bytes(self) -> int | None:
        return -(-self.layout.whole // self.block_size) if self.layout else None

    def gigabytes(self, blocks: int) -> float | None:
        return self.token_bytes and blocks * self.block_size * self.token_bytes / 1e9

    @property
    def has_states(self) -> bool:
        return bool(self.boundaries and self.layout and self.layout.state)

    def new_pool(self) -> BlockPool | None:
        """None if the history tells all that it would."""
        if self.blocks is None and not self.has_states:
            return None
        layout = self.layout if self.boundaries else self.layout and Layout(self.layout.whole)
        policy = self.eviction_policy if self.blocks else "lru"
        return BlockPool(self.blocks or _ENDLESS, policy, layout, self.block_size, self.tiered)


class LogReplay:
    """A log, and columns with a number for each of its requests."""

    def __init__(self, entries: Iterable[Entry], cache: CacheSettings) -> None:
        self.cache = cache
        self.log = Spool()
        self.prompt = array("q")  # Its tokens.
        self.hit = array("q")
        self.seen = array("q")  # What would hit, to the token, if nothing were ever evicted.
        self.shared = array("q")  # Likewise, but on into its reply.
        self.resumable = array("q")  # Its reach, back to where a recurrent state would be saved.
        self.memory_factor = (
            1.0  # The memory that all blocks and states take, over that of the blocks.
        )
        self.stored = array("q")  # What it leaves in the cache, its reply included.
        self.closest = array("q")  # An earlier request that has the matched tokens.
        self.sources: dict[int, tuple[int, ...]] = {}  # Earlier ones that have its missed tokens.
        self.counts: Counter[str] = Counter()  # Requests of which the log tells more.
        self._history = History()
        self._stored: defaultdict[int | None, set[bytes]] = defaultdict(set)  # By pool size.
        self._start()
        self._eras: Counter[str | None] = Counter()  # How often all was lost, or a tenant's part.
        for entry in entries:
            self.play(entry)
        self.finish()

    @property
    def hit_rate(self) -> float:
        return sum(self.hit) / max(1, sum(self.prompt))

    @property
    def computed(self) -> int:
        return sum(self.prompt) - sum(self.hit)

    @property
    def missed(self) -> NDArray[np.int64]:
        return np.subtract(self.prompt, self.hit, dtype=np.int64)

    def play(self, entry: Entry) -> None:
        prompt, number, size = entry.tokens, len(self.log), self.cache.block_size
        assert prompt is not None
        self._forget(entry)
        root = Namespace(
            f"{self._eras[None]} {self._eras[entry.tenant]} {entry.tenant}", entry.salt
        ).root
        # An answer's last token is drawn, but never computed.
        first, *others = [prompt + reply[:-1] for reply in entry.replies] or [prompt]
        kept = len(first) if entry.kept is None else min(entry.kept, len(first))
        reusable = len(prompt) - 1 if entry.reads_cache else 0

        seen = self._history.visit(root, first, len(prompt), kept, number)
        hit = reach = resumable = min(seen.matched, reusable)
        if self._rehearsals:
            hits = self._rehearse(entry, Chain(root, first, size), reach, kept)
            hit, resumable = hits[0], hits[-1] if self.cache.has_states else reach
        elif self._pool:
            hit = self._serve(Chain(root, first, size), len(prompt), reusable, kept, entry.tenant)
            hit = max(hit, reach - reach % size) if self.cache.tiered else hit
        for other in others if kept else ():
            self._history.visit(root, other, 0, len(other), number)
            if self._rehearsals:
                self._rehearse(
                    entry._replace(reads_cache=True), Chain(root, other, size), 0, len(other)
                )
            elif self._pool:
                self._serve(
                    Chain(root, other, size), len(prompt), reusable, len(other), entry.tenant
                )

        self.log.append(entry)
        self.prompt.append(len(prompt))
        self.hit.append(hit - hit % size if self.cache.whole_blocks else hit)
        self.seen.append(reach)
        self.resumable.append(resumable)
        self.shared.append(min(seen.matched, kept or reach))
        self.stored.append(kept or reach)
        self.closest.append(NO_REQUEST if seen.neighbour is None else seen.neighbour)
        if seen.sources and entry.reads_cache:
            self.sources[number] = tuple(source.number for source in seen.sources)
        self.counts["continued"] += any(m["role"] == "assistant" for m in entry.messages[1:])
        self.counts["answered"] += bool(entry.replies)
        if entry.reported:
            self.counts["respelled"] += entry.reported[0] != len(prompt)
            self.counts["reported"] += entry.reported[1] is not None
            self.counts["agreed"] += entry.reported[1] == self.hit[-1]

    def finish(self) -> None:
        """Let go of the caches."""
        if self.cache.has_states and (endless := self._rehearsals[-1].pool).cached:
            self.memory_factor = endless.filled / endless.cached
        del self._history, self._pool, self._rehearsals, self._stored

    def _start(self) -> None:
        """Only a second pool that never evicts can tell which states a larger one would have."""
        cache, self._pool = self.cache, self.cache.new_pool()
        pools = {cache.blocks: self._pool}
        if cache.has_states and cache.blocks:
            pools[None] = replace(cache, blocks=None).new_pool()
        self._rehearsals = [
            Rehearsal(pool, cache.step_tokens, self._stored[blocks] if cache.tiered else None)
            for blocks, pool in pools.items()
            if pool and not pool.layout.resumes_anywhere
        ]

    def _forget(self, entry: Entry) -> None:
        if entry.restarted:
            self._start()
            self._eras[None] += not self.cache.tiered
        if entry.cleared:
            self._eras[entry.tenant] += 1
            if self._pool:
                self._pool.forget(self._pool.labels(entry.tenant))

    def _rehearse(self, entry: Entry, chain: Chain, seen: int, kept: int) -> list[int]:
        """The hit in each of a hybrid's pools."""
        prompt, boundaries = entry.tokens, self.cache.boundaries
        assert prompt is not None
        assert boundaries
        resume_points = boundaries.resume_points(prompt) | dict.fromkeys(
            entry.resume_points, RetentionPriority.HIGH
        )
        return [
            rehearsal.serve(
                chain,
                len(prompt),
                resume_points,
                tenant=entry.tenant,
                reads=entry.reads_cache,
                seen=seen,
                kept=kept,
            )
            for rehearsal in self._rehearsals
        ]

    def _serve(self, chain: Chain, prompt: int, reusable: int, stop: int, tenant: str) -> int:
        """Use the pool as the scheduler does for a sequence that runs alone."""
        pool, size = self._pool, chain.block_size
        assert pool
        room = pool.capacity * size
        prompt, stop = min(prompt, room), min(stop, room)
        stop -= stop % size if self.cache.whole_blocks else 0
        hit = pool.match(chain, min(reusable, room))
        pool.allocate(sequence := BaseSequence(chain, tenant=tenant), hit, prompt)
        if min(prompt, stop) > hit.tokens:
            pool.publish(sequence, hit.tokens, min(prompt, stop))
        # A reply takes its blocks even if they are not kept.
        for start in range(prompt - prompt % size, min(len(chain.tokens), room), size):
            if start == len(sequence.table) * size:
                pool.append_block(sequence)
            if start < stop:
                pool.publish(sequence, start, min(start + size, stop), last=True)
        pool.free(sequence)
        return hit.tokens
