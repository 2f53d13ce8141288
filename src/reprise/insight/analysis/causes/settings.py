"""Misses that the prompt's text does not cause: another salt, no lookup, or too small a cache."""

import math
from dataclasses import replace
from functools import partial
from hashlib import sha256

from reprise.insight.analysis.causes.base import Detector, Example, Fix
from reprise.insight.analysis.sizing import LruCurve
from reprise.insight.replay.entries import Entry
from reprise.insight.replay.log import CacheSettings, LogReplay


class DifferentSalts(Detector):
    cause = "salt"

    def __init__(self) -> None:
        super().__init__()
        self._first: dict[str, tuple[int, str | None]] = {}  # Each tenant's first request and salt.
        self._salts: set[int] = set()

    def examine(self, number: int, entry: Entry, missed: int) -> None:
        first, salt = self._first.setdefault(entry.tenant, (number, entry.salt))
        self._salts.add(hash((entry.tenant, entry.salt)))
        if entry.salt != salt:
            shown = _describe_salt(salt), _describe_salt(entry.salt)
            self.record(Example(number, first, shown, field="cache_salt"), missed)

    def fixes(self, replay: LogReplay) -> list[Fix]:
        advice = (
            f"{len(replay.log):,} requests have {len(self._salts):,} different salts, and hit "
            "only within their own. Send one cache_salt for all who may share prompts. If these "
            "users must be kept apart, give each one lasting salt, and this is the price."
        )
        return [Fix(advice, partial(map, lambda entry: entry._replace(salt=None)))]


class UnreadCache(Detector):
    cause = "not-read"

    def __init__(self) -> None:
        super().__init__()
        self._skips = self._scores = False

    def examine(self, replay: LogReplay, number: int, entry: Entry) -> None:
        if (unread := replay.unread[number]) >= replay.cache.block_size:
            self._skips |= not entry.reads_cache
            self._scores |= entry.prompt_scores is not None
            field = "prompt_logprobs" if entry.body.get("prompt_logprobs") is not None else "echo"
            field = field if entry.reads_cache else "skip_reading_prefix_cache"
            shown = (
                f"computed {replay.seen[number] + unread:,} tokens of this prompt",
                f"sets {field}",
            )
            self.record(Example(number, replay.closest[number], shown, field=field), unread)

    def fixes(self, replay: LogReplay) -> list[Fix]:
        advice = ["Leave out skip_reading_prefix_cache."] * self._skips
        if self._scores:
            why = "vLLM computes all of such a prompt, while Reprise keeps its scores"
            if not replay.cache.whole_blocks:
                why = "Such a request hits only on earlier ones that asked for as many logprobs"
            advice.append(f"Ask for a prompt's logprobs only where you need them. {why}.")
        unasked = partial(map, lambda e: e._replace(reads_cache=True, prompt_scores=None))
        return [Fix(" ".join(advice), unasked)]


class Evictions(Detector):
    cause = "evicted"

    def examine(self, replay: LogReplay, number: int) -> None:
        hit, seen = replay.hit[number], replay.seen[number]
        if (lost := replay.resumable[number] - hit) >= replay.cache.block_size:
            shown = f"computed {seen:,} tokens of this prompt", f"finds {hit:,} of them"
            self.record(Example(number, replay.closest[number], shown), lost)

    def fixes(self, replay: LogReplay) -> list[Fix]:
        cache = replay.cache
        assert cache.blocks
        needed = round(LruCurve(replay).blocks_for(0.99) * replay.memory_factor)
        flag, blocks = _size_flag(max(needed, cache.blocks) * 9 // 8 + 1, cache)
        advice = f"Enlarge the cache with {flag}. Pins or a --cache-dir keep prefixes too."
        return [Fix(advice, cache=replace(cache, blocks=blocks))]


def _describe_salt(salt: str | None) -> str:
    """A salt is a secret, and a report is passed around."""
    digest = sha256(str(salt).encode(errors="replace")).hexdigest()[:8]
    return "no salt" if salt is None else f"a salt with the SHA-256 {digest}…"


def _size_flag(blocks: int, cache: CacheSettings) -> tuple[str, int]:
    """A flag for so many blocks, rounded up to two digits, and the blocks that it gives."""
    if not cache.token_bytes:
        return f"--num-gpu-blocks-override {blocks}", blocks
    block_bytes = cache.token_bytes * cache.block_size
    megabytes = math.ceil(blocks * block_bytes / 1e6)
    step = 10 ** max(0, len(str(megabytes)) - 2)
    megabytes = -(-megabytes // step) * step
    size = f"{megabytes / 1000:g}g" if megabytes >= 1000 else f"{megabytes}m"
    return f"--kv-cache-memory-bytes {size}", megabytes * 10**6 // block_bytes
