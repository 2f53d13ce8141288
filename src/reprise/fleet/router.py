"""A gateway's view of each replica's cache and load. Integers only: no I/O and no clock.

Besides its blocks, a replica reports a *flag* for each that has lost its window or has a state.
"""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from reprise.cache.chain import Chain
from reprise.cache.changes import BlockChange, Change, StateChange
from reprise.cache.labels import key_of, length_of
from reprise.cache.layout import Layout
from reprise.cache.resume import Rule, StateRule, WindowRule, resume_rules
from reprise.fleet.rule import HOT_REQUESTS, ReplicaLoad, Routing, choose

_RECENT = 64  # How many requests count as recent, for each replica.

_Key = TypeVar("_Key")


def block_hashes(chain: Chain) -> list[int]:
    """The first 64 bits of each whole block's key. A collision could cost a miss, and no more."""
    return list(map(_short_hash, chain.keys(len(chain.tokens) // chain.block_size)))


def hash_changes(changes: Iterable[Change], block_size: int) -> list[tuple[int, bool]]:
    """A pool's changes, as hashes and flags that come and go. Partial blocks are left out."""
    hashes = []
    for change in changes:
        name, present = change
        if not isinstance(change, BlockChange):
            rule = StateRule if isinstance(change, StateChange) else WindowRule
            hashes.append((_flag(_short_hash(name), rule), present))
        elif length_of(name) == block_size:
            hashes.append((_short_hash(key_of(name)), present))
    return hashes


def _short_hash(key: bytes) -> int:
    return int.from_bytes(key[:8])


def _flag(hash_: int, kind: type[Rule]) -> int:
    """Flags are negative, so they can share a set with the blocks' hashes."""
    return ~(2 * hash_ + (kind is StateRule))


@dataclass(eq=False)
class Member(ReplicaLoad):
    """One replica."""

    held: set[int] = field(default_factory=set)  # Its blocks and flags, as it last reported them.
    promised: Counter[int] = field(default_factory=Counter)  # Those that its requests will add.
    cursor: int = 0  # How many of its changes have been reported.

    def update(self, changes: Iterable[tuple[int, bool]]) -> None:
        for hash_, held in changes:
            (self.held.add if held else self.held.discard)(hash_)

    def matched(self, hashes: Sequence[int]) -> int:
        """How many of a prompt's blocks it has. Whoever has a block has all before it."""
        return bisect_left(
            hashes, True, key=lambda m: m not in self.held and m not in self.promised
        )


@dataclass(eq=False)
class Ticket:
    """What a request adds to its replica's load and blocks, from the moment that it is routed."""

    name: str
    member: Member
    hashes: list[int]  # Promised until the replica has reported them.
    transient: list[int]  # Promised until the first token.
    queued: int

    def __post_init__(self) -> None:
        self.member.promised.update([*self.hashes, *self.transient])
        self.member.queued += self.queued
        self.member.running += 1

    def on_first_token(self) -> None:
        self.member.queued -= self.queued
        _subtract(self.member.promised, self.transient)
        self.queued, self.transient = 0, []

    def on_finish(self) -> None:
        self.on_first_token()
        self.member.running -= 1

    def on_report(self) -> None:
        """The replica's report now covers this request's blocks."""
        _subtract(self.member.promised, self.hashes)


class Router:
    def __init__(self, routing: Routing, block_size: int, layout: Layout | None = None) -> None:
        self._routing: Routing = routing
        self._rules = resume_rules(layout, block_size) if layout else []
        self._block_size = block_size
        self._routed = 0
        self._recent: deque[tuple[Member, Hashable]] = deque()  # With where each one's match ended.
        self._forks: Counter[Hashable] = Counter()  # Recent requests, by where their match ended.

    def matched(self, hashes: Sequence[int], member: Member) -> int:
        """The blocks after which the replica can resume. What is promised counts as there."""

        def has(kind: type[Rule], depth: int) -> bool:
            flag = _flag(hashes[depth], kind)
            return flag in member.promised or (flag in member.held) == (kind is StateRule)

        blocks = member.matched(hashes)
        while True:
            end = blocks * self._block_size
            ends = (rule.last_resumable(end, partial(has, type(rule))) for rule in self._rules)
            if (resumable := min(ends, default=end)) == end:
                return blocks
            blocks = resumable // self._block_size

    def route(
        self,
        hashes: Sequence[int],
        prompt: int,
        members: Mapping[str, Member],
        resume_points: Collection[int] = (),
        adapter: str | None = None,
    ) -> Ticket:
        size = self._block_size
        hits = {name: self.matched(hashes, member) * size for name, member in members.items()}
        name = self.place(hashes, prompt, hits, members, adapter)
        hit, kept, transient = hits[name], set[int](), list[int]()
        for rule in self._rules:
            needed = (rule.needs(point) for point in resume_points if point >= hit)
            kept.update(_flag(hashes[depth], type(rule)) for depths in needed for depth in depths)
            # A prompt that is still being computed stays resumable wherever another forks from it.
            transient += (_flag(hash_, type(rule)) for hash_ in hashes[hit // size :])
        return Ticket(name, members[name], [*hashes, *kept], transient, prompt - hit)

    def place(
        self,
        blocks: Sequence[Hashable],
        prompt: int,
        hits: dict[str, int],
        members: Mapping[str, Member],
        adapter: str | None = None,
    ) -> str:
        """Choose a prompt's replica, given the tokens that each can reuse."""
        longest = max(hits.values()) // self._block_size
        fork = blocks[longest - 1] if longest else 0
        hot = longest > 0 and self._forks[fork] >= HOT_REQUESTS
        name = choose(self._routing, prompt, hits, members, hot, adapter)
        if adapter:
            members[name].adapters |= {adapter}
        self._remember(members[name], fork, _RECENT * len(members))
        return name

    def _remember(self, member: Member, fork: Hashable, window: int) -> None:
        member.chosen = self._routed = self._routed + 1
        member.recent += 1
        self._forks[fork] += 1
        self._recent.append((member, fork))
        while len(self._recent) > window:
            member, fork = self._recent.popleft()
            member.recent -= 1
            _subtract(self._forks, [fork])


def _subtract(counts: Counter[_Key], keys: Iterable[_Key]) -> None:
    """Unlike `Counter.subtract`, it removes a key that reaches zero."""
    for key in keys:
        if others := counts.pop(key) - 1:
            counts[key] = others
