"""Hooks for everything that counts, logs or publishes what the engine does."""

import logging
from collections import Counter, abc
from typing import NamedTuple

from reprise.cache.changes import Change
from reprise.cache.pool import BlockPool
from reprise.engine.branch import RequestState
from reprise.engine.delta import Delta
from reprise.engine.scheduler import Span
from reprise.engine.sequence import Sequence

log = logging.getLogger(__name__)


class StepResult(NamedTuple):
    spans: list[Span]
    deltas: list[Delta]
    seconds: float
    num_tokens: int  # In all the spans, but for those that were discarded.
    prompt_tokens: int
    drafted: int  # Rows that were guessed,
    discarded: int  # and those of them that were computed in vain.

    @property
    def only_decodes(self) -> bool:
        """Whether each span was one token and its draft."""
        return self.num_tokens + self.discarded == len(self.spans) + self.drafted


class Observer:
    """Its methods run on the engine's thread, so they must be quick."""

    def on_admit(self, state: RequestState, restored: Counter[str]) -> None:
        """A request first runs. `restored` counts the cached tokens that came from each tier."""

    def on_first_token(self, state: RequestState) -> None:
        """A request's prompt is computed."""

    def on_sequence_end(self, state: RequestState, sequence: Sequence) -> None:
        """One of a request's sequences is about to release its blocks, finished or not."""

    def on_finish(self, state: RequestState, reason: str) -> None:
        """A request is over, admitted or not: "abort", "error" or its first answer's reason."""

    def on_draft(self, proposed: int, accepted: int) -> None:
        """A draft has been checked. Both numbers are in tokens."""

    def on_unasked_step(self, state: RequestState) -> None:
        """Blocks are computed for the turn after this request, which is over. See next_turns.py."""

    def on_step(self, step: StepResult) -> None:
        """A step is committed. Its deltas have not gone out yet."""

    def on_cache_cleared(self, tenant: str | None, wholly: bool) -> None:
        """Some or all of a tenant's cache, or of everybody's, was dropped on purpose."""

    def on_cache_changed(self, changes: abc.Sequence[Change]) -> None:
        """The pool's contents have changed. See `Engine.follow_changes`."""


class Observers(list[Observer]):
    def notify(self, event: abc.Callable[[Observer], None]) -> None:
        for observer in self:
            try:
                event(observer)
            except Exception:  # A broken observer must not fail any request.
                log.exception("%s has failed.", type(observer).__name__)

    def report_changes(self, pool: BlockPool) -> None:
        if pool.changes is not None:
            changes = pool.take_changes()
            self.notify(lambda observer: observer.on_cache_changed(changes))
