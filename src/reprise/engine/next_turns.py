"""Computing the start of a conversation's next prompt while the engine has nothing else to do."""

from collections import abc, deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TYPE_CHECKING

from reprise.cache.chain import Chain
from reprise.engine.branch import RequestState
from reprise.engine.observer import Observer
from reprise.engine.scheduler import Scheduler
from reprise.engine.sequence import Sequence

if TYPE_CHECKING:
    from reprise.engine.engine import Engine

# How the prompt after a finished request will start, if not with that request's own tokens.
# It is called on another thread.
Predictor = abc.Callable[[RequestState], Chain | None]
_REMEMBERED = 16  # Of each tenant's finished requests, the latest.
_LEAST_GAIN = 32  # Tokens. Fewer cost the next turn hardly more than its own question does.
_SHARE_OF_STEP = 32  # A request that arrives waits for no more than this part of a full step.
_POLL_SECONDS = 0.002  # The same, while a prediction is under way.


@dataclass(eq=False, slots=True)
class _Turn:
    after: RequestState
    start: Future[Chain | None] | None = None  # Once it has been asked for.


class NextTurns(Observer):
    """For a template that rewrites a reply when it is sent back, as by dropping its reasoning.

    It has a scheduler of its own, so its work shows in no count of requests or tokens. Its blocks
    are free ones, or those of the reply as it was generated, which the next turn would not hit.
    """

    def __init__(self, engine: "Engine", predict: Predictor) -> None:
        self.computed = 0  # Tokens.
        self._engine, self._predict, self._pool = engine, predict, engine.scheduler.pool
        self._scheduler = Scheduler(self._pool, 1, max(2, engine.step_tokens // _SHARE_OF_STEP))
        self._predictor = ThreadPoolExecutor(1, "next-turn")  # A long template takes its time.
        self._waiting: dict[str, deque[_Turn]] = {}  # By realm, the latest last.
        self._turn: _Turn | None = None
        self._sequence: Sequence | None = None  # Its own, once that is known.

    @property
    def has_work(self) -> bool:
        return bool(self._turn or self._waiting)

    def step(self) -> None:
        """Only while the engine is idle."""
        turn = self._turn = self._turn or self._take_turn()
        turn.start = turn.start or self._predictor.submit(self._predict, turn.after)
        if self._sequence:
            self._compute(turn, self._sequence)
        elif wait([turn.start], _POLL_SECONDS).done:
            self._begin(turn, turn.start.result())
        self._engine.observers.report_changes(self._pool)

    def pause(self) -> None:
        """Give back all that it holds. What it has computed stays cached, to go on from later."""
        if self._turn:
            self._remember(self._turn)
            self._end()

    def on_finish(self, state: RequestState, reason: str) -> None:
        first, *others = state.branches
        is_kept = first.sequence.writes_cache and reason in ("stop", "length")
        if is_kept and not others and state.request.options.raw_request:
            self._remember(_Turn(state))

    def on_cache_cleared(self, tenant: str | None, wholly: bool) -> None:
        if self._sequence:
            self._sequence.writes_cache = False  # The blocks before its own may be gone.
        self.pause()
        for realm in list(self._waiting) if tenant is None else [tenant]:
            self._waiting.pop(realm, None)

    def _remember(self, turn: _Turn) -> None:
        realm = turn.after.request.options.namespace.realm
        self._waiting.setdefault(realm, deque(maxlen=_REMEMBERED)).append(turn)

    def _take_turn(self) -> _Turn:
        """From each realm in rotation."""
        realm = next(iter(self._waiting))
        turn = (others := self._waiting.pop(realm)).pop()
        if others:
            self._waiting[realm] = others
        return turn

    def _begin(self, turn: _Turn, chain: Chain | None) -> None:
        if not chain:
            return self._end()
        hit, old = self._pool.match(chain, len(chain.tokens)), turn.after.branches[0].sequence
        stop = self._pool.make_room_instead_of(old.chain, chain, hit, _LEAST_GAIN)
        if stop - hit.tokens < _LEAST_GAIN:
            return self._end()
        chain = chain.copy(stop)
        chain.tokens.append(0)  # As for any sequence, its last token is never computed.
        sequence = Sequence(chain, stop, tenant=old.tenant, adapter=old.adapter, may_evict=False)
        sequence.fed_until, self._sequence = lambda start: stop, sequence
        return self._scheduler.add(sequence)

    def _compute(self, turn: _Turn, sequence: Sequence) -> None:
        plan = self._scheduler.plan()
        self._engine.compute_unasked(plan, turn.after)
        for span in plan.spans:
            self._scheduler.commit(span)
            self.computed += span.stop - span.start
        if not plan.spans or sequence.computed + 1 == len(sequence.chain.tokens):
            self._end()

    def _end(self) -> None:
        if self._sequence:
            self._scheduler.remove(self._sequence)
        self._turn = self._sequence = None
