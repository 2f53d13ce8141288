"""Replaying a log of requests, and recording what each one hits."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from reprise.cache.boundaries import Boundaries
from reprise.cache.chain import Chain
from reprise.cache.labels import Namespace
from reprise.cache.layout import Layout
from reprise.cache.pool import BlockPool
from reprise.cache.sequence import RetentionPriority
from reprise.insight.history import History
from reprise.insight.replay.entries import Entry, Spool
from reprise.insight.replay.loop import Replayer

_UNLIMITED = 2**40  # Blocks.


@dataclass(frozen=True, kw_only=True)
class CacheSettings:
    block_size: int
    whole_blocks: bool  # Whether hits end at a block, as vLLM's do.
    blocks: int | None  # None if it never evicts.
    eviction_policy: str
    layout: Layout | None  # None if the model's config has no sizes.
    boundaries: Boundaries | None = None  # None to replay as if a hit could end anywhere.
    step_tokens: int = 512
    tiered: bool = False  # Whether whole blocks outlast evictions and restarts.

    @property
    def token_bytes(self) -> int | None:
        return -(-self.layout.whole // self.block_size) if self.layout else None

    @property
    def has_states(self) -> bool:
        return bool(self.boundaries and self.layout and self.layout.state)

    def gigabytes(self, blocks: int) -> float | None:
        return self.token_bytes and blocks * self.block_size * self.token_bytes / 1e9

    def new_pool(self, blocks: int) -> BlockPool:
        layout = self.layout if self.boundaries else self.layout and Layout(self.layout.whole)
        policy = "lru" if blocks == _UNLIMITED else self.eviction_policy
        return BlockPool(blocks, policy, layout, self.block_size, self.tiered)


class LogReplay:
    """A log of tokenized entries, and columns with a number for each of them."""

    def __init__(self, entries: Iterable[Entry], cache: CacheSettings) -> None:
        self.cache = cache
        self.log = Spool()
        self.prompt = array("q")  # Its tokens.
        self.hit = array("q")
        self.seen = array("q")  # What would hit if nothing were evicted and hits ended anywhere.
        self.resumable = array("q")  # What would hit if nothing were evicted.
        self.unread = array("q")  # What was computed before, but lies beyond what it may read.
        self.stored = array("q")  # The tokens that it leaves in the cache, its reply included.
        self.shared = array("q")  # How many of those were there already.
        self.closest = array("q")  # An earlier request that has the shared tokens.
        self.sources: dict[int, tuple[int, ...]] = {}  # Earlier ones that have its missed tokens.
        self.counts: Counter[str] = Counter()  # Of requests, for the report's notes.

        caches = _Caches(cache)
        for entry in entries:
            self._add(entry, caches)
        self.memory_factor = caches.memory_factor()
        self.missed = np.subtract(self.prompt, self.hit, dtype=np.int64)
        self.computed = int(self.missed.sum())
        self.hit_rate = sum(self.hit) / max(1, sum(self.prompt))

    def _add(self, entry: Entry, caches: "_Caches") -> None:
        prompt, number, root = entry.tokens, len(self.log), caches.root_for(entry)
        assert prompt is not None
        # An answer's last token is sampled, but never fed to the model.
        first, *others = [prompt + reply[:-1] for reply in entry.replies] or [prompt]
        kept = len(first) if entry.kept is None else min(entry.kept, len(first))
        match = caches.history.match_and_add(root, first, len(prompt), kept, number)
        readable = caches.readable(entry, root, kept)
        seen = min(match.length, readable)
        hit, resumable = caches.run(entry, root, first, readable, seen, kept)
        for other in others if kept else ():
            caches.history.add(root, other, number)
            caches.run(entry, root, other, len(prompt) - 1, 0, len(other))

        self.log.append(entry)
        self.prompt.append(len(prompt))
        self.hit.append(hit)
        self.seen.append(seen)
        self.resumable.append(resumable)
        self.unread.append(min(match.length, len(prompt) - 1) - seen)
        self.stored.append(kept or seen)
        self.shared.append(min(match.length, kept or seen))
        self.closest.append(match.closest)
        if match.sources and entry.reads_cache:
            self.sources[number] = tuple(source.number for source in match.sources)
        self.counts["continued"] += any(m["role"] == "assistant" for m in entry.messages[1:])
        self.counts["answered"] += bool(entry.replies)
        if entry.reported:
            self.counts["other_length"] += entry.reported[0] != len(prompt)
            self.counts["reported"] += entry.reported[1] is not None
            self.counts["agreed"] += entry.reported[1] == hit


class _Caches:
    """The cache that was asked for, and an unlimited one to compare it with.

    The history stands in for an unlimited pool, unless hits depend on where states were saved.
    """

    def __init__(self, settings: CacheSettings) -> None:
        self.history = History()
        self._settings = settings
        self._resets: Counter[str | None] = Counter()  # By tenant, or None for everybody.
        self._tiers: defaultdict[int, set[bytes]] = defaultdict(set)  # By the pool's size.
        self._restart()

    def root_for(self, entry: Entry) -> bytes:
        """Applies a restart or a reset. A new root makes the history and the tiers miss."""
        if entry.restarted:
            self._restart()
            self._resets[None] += not self._settings.tiered
        if entry.cleared:
            self._resets[entry.tenant] += 1
            if limited := self._replayers.get(self._settings.blocks):
                limited.pool.forget(limited.pool.labels(entry.tenant))
        realm = f"{self._resets[None]} {self._resets[entry.tenant]} {entry.tenant}"
        return Namespace(realm, entry.salt, entry.adapter).root

    def readable(self, entry: Entry, root: bytes, kept: int) -> int:
        """How far a request may hit. One for its prompt's scores needs those of an earlier one."""
        assert entry.tokens is not None
        limit = len(entry.tokens) - 1
        if entry.prompt_scores is not None:
            scored = self._scored[entry.prompt_scores]
            known = scored.match_and_add(root, entry.tokens, 0, min(kept, limit + 1), 0).length
            limit = 0 if self._settings.whole_blocks else max(0, known - 1)
        return limit if entry.reads_cache else 0

    def run(
        self, entry: Entry, root: bytes, tokens: "array[int]", readable: int, seen: int, kept: int
    ) -> tuple[int, int]:
        """The hit in each of the two caches."""
        assert entry.tokens is not None
        settings, hits = self._settings, dict[int | None, int]()
        chain = Chain(root, tokens, settings.block_size)
        unit, points = settings.block_size if settings.whole_blocks else 1, {}
        if settings.boundaries and self._replayers:
            points = settings.boundaries.resume_points(entry.tokens)
            points |= dict.fromkeys(entry.resume_points, RetentionPriority.HIGH)
        for blocks, replayer in self._replayers.items():
            # A hybrid cannot hit all of a prompt that is cut to fit: it computes the last token.
            longest = replayer.max_blocks * chain.block_size if settings.boundaries else len(tokens)
            hits[blocks] = replayer.run(
                chain,
                max(1, min(len(entry.tokens), longest)),
                tenant=entry.tenant,
                readable=readable,
                seen=seen,
                kept=kept - kept % unit,
                resume_points=points,
            )
        unlimited = hits.get(_UNLIMITED, seen)
        return hits.get(settings.blocks, unlimited) // unit * unit, unlimited

    def memory_factor(self) -> float:
        """The memory that all blocks and states take, over that of the blocks alone."""
        pool = self._replayers[_UNLIMITED].pool if self._settings.has_states else None
        return pool.filled / pool.cached if pool and pool.cached else 1

    def _restart(self) -> None:
        settings = self._settings
        self._replayers: dict[int | None, Replayer] = {}
        self._scored: defaultdict[int, History] = defaultdict(History)  # By how many scores.
        for blocks in filter(None, (settings.blocks, _UNLIMITED * settings.has_states)):
            tier = self._tiers[blocks] if settings.tiered else None
            pool = settings.new_pool(blocks)
            self._replayers[blocks] = Replayer(pool, settings.step_tokens, tier)
