"""What the rule must know of each replica. Integers only: no I/O and no clock."""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from reprise.cache.chain import Chain
from reprise.cache.changes import BlockChange, Change, StateChange, WindowChange
from reprise.cache.labels import key_of, length_of
from reprise.cache.layout import Layout
from reprise.cache.resume import StateRule, WindowRule
from reprise.fleet.resumption import Resumption, flag
from reprise.fleet.rule import ReplicaLoad, Routing, choose

_RECENT = 64  # Requests for each replica.


def marks_of(chain: Chain) -> list[int]:
    """A block's *mark* is the start of its key. A collision could cost a miss, and no more."""
    return list(map(_mark, chain.keys(len(chain.tokens) // chain.block_size)))


def changed_marks(changes: Iterable[Change], block_size: int) -> list[tuple[int, bool]]:
    """A pool's changes as marks that come and go. Blocks that are not full are left out."""
    marks = []
    for change in changes:
        match change:
            case BlockChange(label, cached) if length_of(label) == block_size:
                marks.append((_mark(key_of(label)), cached))
            case StateChange(key, saved):
                marks.append((flag(_mark(key), StateRule), saved))
            case WindowChange(key, dropped):
                marks.append((flag(_mark(key), WindowRule), dropped))
    return marks


def _mark(key: bytes) -> int:
    return int.from_bytes(key[:8])


@dataclass(eq=False)
class Member:
    """Its marks are bounded by its pool and its unfinished requests."""

    held: set[int] = field(default_factory=set)  # As it last reported.
    promised: Counter[int] = field(default_factory=Counter)  # By tickets.
    queued: int = 0
    running: int = 0
    recent: int = 0
    chosen: int = 0

    def learn(self, changes: Iterable[tuple[int, bool]]) -> None:
        for mark, held in changes:
            (self.held.add if held else self.held.discard)(mark)

    def matched(self, marks: Sequence[int]) -> int:
        """Whoever has a block has all before it."""
        return bisect_left(marks, True, key=lambda m: m not in self.held and m not in self.promised)


class Ticket:
    """A request's part in its replica's standing, from the moment that it is routed."""

    def __init__(
        self, name: str, member: Member, marks: Sequence[int], uncached: int, passing: Sequence[int]
    ) -> None:
        """It promises `marks` until they are reported, and `passing` ones until it answers."""
        self.name = name
        self._member, self._marks, self._queued, self._passing = member, marks, uncached, passing
        member.promised.update([*marks, *passing])
        member.queued += uncached
        member.running += 1

    def answering(self) -> None:
        self._member.queued -= self._queued
        self._withdraw(self._passing)
        self._queued, self._passing = 0, ()

    def ended(self) -> None:
        self.answering()
        self._member.running -= 1

    def reported(self) -> None:
        """The replica's own word on these blocks is in."""
        self._withdraw(self._marks)

    def _withdraw(self, marks: Iterable[int]) -> None:
        promised = self._member.promised
        for mark in marks:
            if others := promised.pop(mark) - 1:
                promised[mark] = others


class Router:
    def __init__(self, routing: Routing, block_size: int, layout: Layout | None = None) -> None:
        self._routing: Routing = routing
        self._resumption = Resumption(layout, block_size)
        self._block_size = block_size
        self._routed = 0
        self._recent: deque[tuple[Member, int]] = deque()  # With the mark where each one parted.
        self._crowds: Counter[int] = Counter()

    def matched(self, marks: Sequence[int], member: Member) -> int:
        """The blocks after which the replica can resume."""
        return self._resumption.blocks(marks[: member.matched(marks)], member.held, member.promised)

    def route(
        self,
        marks: Sequence[int],
        prompt: int,
        members: Mapping[str, Member],
        resume_points: Iterable[int] = (),
    ) -> Ticket:
        matches = [self.matched(marks, member) for member in members.values()]
        fork = marks[max(matches) - 1] if any(matches) else 0
        loads = [
            ReplicaLoad(blocks * self._block_size, m.queued, m.running, m.recent, m.chosen)
            for blocks, m in zip(matches, members.values(), strict=True)
        ]
        index = choose(self._routing, prompt, self._crowds[fork] if fork else 0, loads)
        name = list(members)[index]
        self._remember(members[name], fork, _RECENT * len(members))
        hit = loads[index].matched
        # A prompt that is still being computed stays resumable wherever another parts from it.
        passing = self._resumption.flags(marks[matches[index] :])
        kept = self._resumption.flags_at(marks, (point for point in resume_points if point >= hit))
        return Ticket(name, members[name], [*marks, *kept], prompt - hit, passing)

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
