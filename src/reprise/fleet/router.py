"""A gateway's view of each replica's cache and load. Integers only: no I/O and no clock."""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from reprise.cache.chain import Chain
from reprise.cache.changes import BlockChange, Change, StateChange
from reprise.cache.labels import key_of, length_of
from reprise.cache.layout import Layout
from reprise.cache.resume import StateRule, WindowRule
from reprise.fleet.resumption import Resumption, flag
from reprise.fleet.rule import ReplicaLoad, Routing, choose

_RECENT = 64  # How many requests count as recent, for each replica.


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
            hashes.append((flag(_short_hash(name), rule), present))
        elif length_of(name) == block_size:
            hashes.append((_short_hash(key_of(name)), present))
    return hashes


def _short_hash(key: bytes) -> int:
    return int.from_bytes(key[:8])


@dataclass(eq=False)
class Member:
    """One replica. See `ReplicaLoad` for the counts."""

    held: set[int] = field(default_factory=set)  # Its blocks, as it last reported them.
    promised: Counter[int] = field(default_factory=Counter)  # Those that its requests will add.
    queued: int = 0
    running: int = 0
    recent: int = 0
    chosen: int = 0

    def update(self, changes: Iterable[tuple[int, bool]]) -> None:
        for hash_, held in changes:
            (self.held.add if held else self.held.discard)(hash_)

    def matched(self, hashes: Sequence[int]) -> int:
        """How many of a prompt's blocks it has. Whoever has a block has all before it."""
        return bisect_left(
            hashes, True, key=lambda m: m not in self.held and m not in self.promised
        )


class Ticket:
    """What a request adds to its replica's load and blocks, from the moment that it is routed."""

    def __init__(
        self, name: str, member: Member, hashes: list[int], uncached: int, transient: list[int]
    ) -> None:
        """It promises `hashes` until they are reported, and `transient` ones during its prefill."""
        self.name = name
        self._member, self._hashes, self._queued, self._transient = (
            member,
            hashes,
            uncached,
            transient,
        )
        member.promised.update([*hashes, *transient])
        member.queued += uncached
        member.running += 1

    def on_first_token(self) -> None:
        self._member.queued -= self._queued
        self._withdraw(self._transient)
        self._queued, self._transient = 0, []

    def on_finish(self) -> None:
        self.on_first_token()
        self._member.running -= 1

    def on_report(self) -> None:
        """The replica's report now covers this request's blocks."""
        self._withdraw(self._hashes)

    def _withdraw(self, hashes: Iterable[int]) -> None:
        promised = self._member.promised
        for hash_ in hashes:
            if others := promised.pop(hash_) - 1:
                promised[hash_] = others


class Router:
    def __init__(self, routing: Routing, block_size: int, layout: Layout | None = None) -> None:
        self._routing: Routing = routing
        self._resumption = Resumption(layout, block_size)
        self._block_size = block_size
        self._routed = 0
        self._recent: deque[tuple[Member, int]] = deque()  # With where each one's match ended.
        self._crowds: Counter[int] = Counter()  # Recent requests, by where their match ended.

    def matched(self, hashes: Sequence[int], member: Member) -> int:
        """The blocks after which the replica can resume."""
        return self._resumption.blocks(
            hashes[: member.matched(hashes)], member.held, member.promised
        )

    def route(
        self,
        hashes: Sequence[int],
        prompt: int,
        members: Mapping[str, Member],
        resume_points: Iterable[int] = (),
    ) -> Ticket:
        matches = [self.matched(hashes, member) for member in members.values()]
        fork = hashes[max(matches) - 1] if any(matches) else 0
        loads = [
            ReplicaLoad(blocks * self._block_size, m.queued, m.running, m.recent, m.chosen)
            for blocks, m in zip(matches, members.values(), strict=True)
        ]
        index = choose(self._routing, prompt, self._crowds[fork] if fork else 0, loads)
        name = list(members)[index]
        self._remember(members[name], fork, _RECENT * len(members))
        hit = loads[index].matched
        # A prompt that is still being computed stays resumable wherever another forks from it.
        transient = self._resumption.flags(hashes[matches[index] :])
        kept = self._resumption.flags_at(hashes, (point for point in resume_points if point >= hit))
        return Ticket(name, members[name], [*hashes, *kept], prompt - hit, transient)

    def _remember(self, member: Member, fork: int, window: int) -> None:
        member.chosen = self._routed = self._routed + 1
        member.recent += 1
        self._crowds[fork] += 1
        self._recent.append((member, fork))
        while len(self._recent) > window:
            member, fork = self._recent.popleft()
            member.recent -= 1
            if others := self._crowds.pop(fork) - 1:
                self._crowds[fork] = others
