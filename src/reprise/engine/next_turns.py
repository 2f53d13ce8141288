"""Computing the start of a conversation's next prompt while the engine has nothing else to do."""

from collections import abc, deque
from typing import TYPE_CHECKING

from reprise.cache.chain import Chain
from reprise.engine.branch import RequestState
from reprise.engine.observer import Observer
from reprise.engine.scheduler import Scheduler
from reprise.engine.sequence import Sequence

if TYPE_CHECKING:
    from reprise.engine.engine import Engine

# How the prompt after a finished request will start, if not with that request's own tokens.
Predictor = abc.Callable[[RequestState], Chain | None]
_REMEMBERED = 16  # Of each tenant's finished requests, the latest.
_LEAST_GAIN = 32  # Tokens. Fewer cost the next turn hardly more than its own question does.
_SHARE_OF_STEP = 32  # A request that arrives waits for no more than this part of a full step.


class NextTurns(Observer):
    """For a template that rewrites a reply when it is sent back, as by dropping its reasoning.

    It has a scheduler of its own, so its work shows in no count of requests or tokens. Its blocks
    are free ones, or those of the reply as it was generated, which the next turn would not hit.
    """

    def __init__(self, engine: "Engine", predict: Predictor) -> None:
        self.computed = 0  # Tokens.
        self._engine, self._predict, self._pool = engine, predict, engine.scheduler.pool
        self._scheduler = Scheduler(self._pool, 1, max(2, engine.step_tokens // _SHARE_OF_STEP))
        self._finished: dict[str, deque[RequestState]] = {}  # By realm, the latest last.
        self._current: tuple[RequestState, Sequence] | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._current or self._finished)

    def step(self) -> None:
        """Only while the engine is idle."""
        if not self._current:
            return self._begin()
        state, sequence = self._current
        plan = self._scheduler.plan()
        self._engine.compute_unasked(plan, state)
        for span in plan.spans:
            self._scheduler.commit(span)
            self.computed += span.stop - span.start
        if not plan.spans or sequence.computed + 1 == len(sequence.chain.tokens):
            self._end()
        return self._engine.observers.report_changes(self._pool)

    def pause(self) -> None:
        """Give back all that it holds. What it has computed stays cached, to go on from later."""
        if self._current:
            self._remember(self._current[0])
            self._end()

    def on_finish(self, state: RequestState, reason: str) -> None:
        first, *others = state.branches
        is_kept = first.sequence.writes_cache and reason in ("stop", "length")
        if is_kept and not others and state.request.options.raw_request:
            self._remember(state)

    def on_cache_cleared(self, tenant: str | None, wholly: bool) -> None:
        if self._current:
            self._current[1].writes_cache = False  # The blocks before its own may be gone.
            self.pause()
        for realm in list(self._finished) if tenant is None else [tenant]:
            self._finished.pop(realm, None)

    def _remember(self, state: RequestState) -> None:
        realm = state.request.options.namespace.realm
        self._finished.setdefault(realm, deque(maxlen=_REMEMBERED)).append(state)

    def _begin(self) -> None:
        """Realms take turns."""
        realm = next(iter(self._finished))
        state = (others := self._finished.pop(realm)).pop()
        if others:
            self._finished[realm] = others
        if not (chain := self._predict(state)):
            return
        hit, replaced = self._pool.match(chain, len(chain.tokens)), state.branches[0].sequence
        if len(chain.tokens) - hit.tokens < _LEAST_GAIN:
            return
        stop = min(len(chain.tokens), self._pool.room_instead_of(replaced.chain, chain, hit))
        if stop - hit.tokens >= _LEAST_GAIN:
            chain = chain.copy(stop)
            chain.tokens.append(0)  # As for any sequence, its last token is never computed.
            sequence = Sequence(chain, stop, tenant=replaced.tenant, adapter=replaced.adapter)
            sequence.fed_until = lambda start: stop
            self._scheduler.add(sequence)
            self._current = state, sequence

    def _end(self) -> None:
        assert self._current
        self._scheduler.remove(self._current[1])
        self._current = None
