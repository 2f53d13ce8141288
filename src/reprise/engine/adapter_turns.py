"""Which sequences may start, when only so many adapters can run at once."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain

from reprise.engine.queue import MAX_OVERTAKES
from reprise.engine.sequence import Sequence


class AdapterTurns:
    """An adapter keeps its turn while any of its sequences runs. The base model needs none.

    A sequence that may not start is parked here, so that it holds up no queue. A free turn goes to
    the adapter that has waited longest. While one waits, only so many more sequences may join each
    running one, so that every turn comes to an end.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._holders: dict[str, set[Sequence]] = {}  # They run, or have been called to.
        self._parked: dict[str, dict[Sequence, None]] = {}
        self._joined: Counter[str] = Counter()  # While another adapter waited.

    @property
    def are_taken(self) -> bool:
        return len(self._holders) >= self._capacity

    @property
    def num_parked(self) -> int:
        return sum(map(len, list(self._parked.values())))

    def parked(self) -> Iterator[Sequence]:
        return chain(*self._parked.values())

    def is_parked(self, sequence: Sequence) -> bool:
        return sequence in self._parked.get(sequence.adapter or "", ())

    def admits(self, sequence: Sequence) -> bool:
        if (adapter := sequence.adapter) is None:
            return True
        if adapter not in self._holders:
            return not self.are_taken
        return sequence in self._holders[adapter] or self._joined[adapter] < MAX_OVERTAKES

    def park(self, sequence: Sequence) -> None:
        assert sequence.adapter
        self._parked.setdefault(sequence.adapter, {})[sequence] = None

    def start(self, sequence: Sequence) -> None:
        if adapter := sequence.adapter:
            self._holders.setdefault(adapter, set()).add(sequence)
            self._joined[adapter] += self._next_in_line() is not None

    def leave(self, sequence: Sequence) -> list[Sequence]:
        """It no longer runs or waits. Returns the parked sequences that go back to their queues."""
        if (adapter := sequence.adapter) is None:
            return []
        self._parked.get(adapter, {}).pop(sequence, None)
        self._holders.get(adapter, set()).discard(sequence)
        if not self._parked.get(adapter):
            self._parked.pop(adapter, None)
        if not self._holders.get(adapter):
            self._holders.pop(adapter, None)
            del self._joined[adapter]
        called: list[Sequence] = []
        if not self.are_taken and (waiting := self._next_in_line()):
            called += self._parked.pop(waiting)
            self._holders[waiting] = {called[0]}
        if not self._next_in_line():
            called += self.parked()
            self._parked.clear()
            self._joined.clear()
        return called

    def _next_in_line(self) -> str | None:
        return next((adapter for adapter in self._parked if adapter not in self._holders), None)
