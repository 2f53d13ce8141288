"""Which sequences may start, when only so many adapters can run at once."""

from collections import Counter

from reprise.engine.queue import MAX_OVERTAKES


class AdapterTurns:
    """An adapter keeps its turn while any of its sequences runs. The base model needs none.

    While another waits, only so many more may join one, so that every turn comes to an end.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._running: Counter[str] = Counter()
        self._joined: Counter[str] | None = None  # Since an adapter began to wait, if one does.

    def admits(self, adapter: str | None) -> bool:
        if adapter is None:
            return True
        if adapter in self._running:
            return not self._joined or self._joined[adapter] < MAX_OVERTAKES
        has_room = len(self._running) < self._capacity
        if not has_room and self._joined is None:
            self._joined = Counter()
        return has_room

    def start(self, adapter: str | None) -> None:
        if adapter is None:
            return
        if adapter not in self._running:
            self._joined = None
        elif self._joined is not None:
            self._joined[adapter] += 1
        self._running[adapter] += 1

    def end(self, adapter: str | None) -> None:
        if adapter is not None and (others := self._running.pop(adapter) - 1):
            self._running[adapter] = others
