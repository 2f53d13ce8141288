"""Misses for which the prompt is not to blame: another salt, or an eviction."""

from collections.abc import Iterable
from dataclasses import replace
from hashlib import sha256

from reprise.insight.analysis.causes.base import Clue, Fix, Suspect
from reprise.insight.analysis.sizing import LruCurve
from reprise.insight.replay.entries import Entry
from reprise.insight.replay.log import LogReplay
from reprise.insight.reports.wording import size_flag


class Salted(Suspect):
    cause = "salt"

    def __init__(self) -> None:
        super().__init__()
        self._firsts: dict[str, tuple[int, str | None]] = {}  # By tenant.
        self._salts: set[int] = set()

    def examine(self, number: int, entry: Entry, missed: int) -> None:
        first, salt = self._firsts.setdefault(entry.tenant, (number, entry.salt))
        self._salts.add(hash((entry.tenant, entry.salt)))
        if entry.salt != salt:
            self.note(
                Clue(number, first, (_named(salt), _named(entry.salt)), 0, "cache_salt"), missed
            )

    def fixes(self, replay: LogReplay) -> list[Fix]:
        def mend(entries: Iterable[Entry]) -> Iterable[Entry]:
            return (entry._replace(salt=None) for entry in entries)

        advice = (
            f"{len(replay.log):,} requests have {len(self._salts):,} different salts, and hit "
            "only within their own. Send one cache_salt for all who may share prompts. If these "
            "users must be kept apart, give each one lasting salt, and this is the price."
        )
        return [Fix(advice, mend)]


class Evicted(Suspect):
    cause = "evicted"

    def examine(self, replay: LogReplay, number: int) -> None:
        lost = replay.resumable[number] - replay.hit[number]
        if lost >= replay.cache.block_size:
            other = replay.neighbour[number]
            told = (
                f"computed {replay.reach[number]:,} tokens of this prompt",
                f"finds {replay.hit[number]:,} of them",
            )
            self.note(Clue(number, other, told), lost)

    def fixes(self, replay: LogReplay) -> list[Fix]:
        cache = replay.cache
        assert cache.blocks
        needed = round(LruCurve(replay).blocks_for(0.99) * replay.bulk)
        blocks = max(needed, cache.blocks) * 9 // 8 + 1
        flag, blocks = size_flag(blocks, cache)
        advice = f"Enlarge the cache with {flag}. Pins or a --cache-dir keep prefixes too."
        return [Fix(advice, cache=replace(cache, blocks=blocks))]


def _named(salt: str | None) -> str:
    """A salt is a secret, and a report is passed around."""
    digest = sha256(str(salt).encode(errors="replace")).hexdigest()[:8]
    return "no salt" if salt is None else f"a salt with the SHA-256 {digest}…"
