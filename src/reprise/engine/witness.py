"""Looking on as the engine works."""

import logging
from collections import Counter, abc

from reprise.cache.changes import Change
from reprise.cache.pool import BlockPool
from reprise.engine.request import Request
from reprise.engine.sequence import Sequence

log = logging.getLogger(__name__)


class Witness:
    """Is told of events on the engine's thread, and so must be quick."""

    def admitted(self, request: Request, sequence: Sequence, restored: Counter[str]) -> None:
        """For the first time. Its cached tokens are known, and which came from which tier."""

    def answering(self, request: Request, sequence: Sequence) -> None:
        """Its first token is drawn."""

    def leaving(self, request: Request, sequence: Sequence) -> None:
        """One of its sequences is about to end, finished or not."""

    def ended(self, request: Request) -> None:
        """It may never have been admitted."""

    def cleared(self, tenant: str | None, wholly: bool) -> None:
        """Some or all of a tenant's cache, or of everybody's, was dropped on purpose."""

    def changed(self, changes: abc.Sequence[Change]) -> None:
        """The pool's contents have changed. See `Engine.follow_changes`."""


class Witnesses(list[Witness]):
    def tell(self, event: abc.Callable[[Witness], None]) -> None:
        for witness in self:
            try:
                event(witness)
            except Exception:  # No answer may fail for an onlooker's sake.
                log.exception("%s has failed.", type(witness).__name__)

    def catch_up(self, pool: BlockPool) -> None:
        if pool.changes is not None:
            changes = pool.take_changes()
            self.tell(lambda witness: witness.changed(changes))
