"""Choosing a token from a row of logits.

Each row is handled alone, and a draw depends only on the seed, the branch and the position. So an
answer is the same in any batch, after preemption, and with or without speculation.
"""

import math
from collections import deque
from collections.abc import Sequence
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from reprise.backends.base import NONE_ALLOWED, Draw, Drawn
from reprise.engine.adjustments import Adjuster, adjusted
from reprise.engine.request import Request
from reprise.errors import GenerationError, Unsatisfiable
from reprise.sampling_params import SamplingParams

Row = NDArray[np.float32]
# A token that is this much less likely than the best is never drawn, which saves most work.
_NEGLIGIBLE = 1e-8
_GREEDY_BELOW = 1e-5  # Below this temperature, the best token is taken.
_RUN = 256  # Weights that are summed at once.
_NONE_ALLOWED = "The request rules out every token. Loosen its constraints."
_NOT_FINITE = "The model's logits are not finite. Its weights may be damaged."


def uniform(seed: int, branch: int, position: int) -> float:
    """A number from [0, 1)."""
    digest = blake2b(b"%d %d %d" % (seed, branch, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def best_token(logits: Row) -> int:
    token = int(logits.argmax())  # NumPy ranks NaN above everything.
    if logits[token] == -math.inf:
        raise Unsatisfiable(_NONE_ALLOWED)
    if not math.isfinite(logits[token]):
        raise GenerationError(_NOT_FINITE)
    return token


def best_tokens(rows: Row) -> list[int]:
    """That of each row, or -1 where `best_token` would fail."""
    if not rows.size:
        return []
    tokens = rows.argmax(1)
    best: list[int] = np.where(np.isfinite(rows[np.arange(len(rows)), tokens]), tokens, -1).tolist()
    return best


def draw(logits: Row, params: SamplingParams, chance: float) -> int:
    """Apply temperature, min_p, top_k and top_p in vLLM's order, and pick by a uniform `chance`."""
    peak = logits[best_token(logits)]
    tokens = np.flatnonzero(logits >= float(peak) - _cutoff(params))
    scores = logits[tokens]
    if 0 < params.top_k < len(tokens):
        kept = scores >= np.partition(scores, -params.top_k)[-params.top_k]
        tokens, scores = tokens[kept], scores[kept]
    weights = np.exp((scores - peak) * np.float32(1 / params.temperature))
    if params.top_p < 1:
        kept = _nucleus(weights, params.top_p)
        tokens, weights = tokens[kept], weights[kept]
    return int(tokens[_pick(weights, chance)])


def _pick(weights: Row, chance: float) -> int:
    """The first entry at which the running total reaches that share of the whole.

    A running total adds one number at a time, so it is taken of runs, and then within one run.
    """
    starts = np.arange(0, len(weights), _RUN)
    edges = np.add.reduceat(weights, starts, dtype=np.float64).cumsum()
    target = chance * edges[-1]
    run = int(edges.searchsorted(target))
    within = weights[run * _RUN :][:_RUN].cumsum(dtype=np.float64)
    # Rounding may leave the target just past the run's own total.
    return run * _RUN + int(within[:-1].searchsorted(target - (edges[run - 1] if run else 0)))


def _cutoff(params: SamplingParams) -> float:
    """How far below the best logit a token's may be."""
    return -params.temperature * math.log(max(params.min_p, _NEGLIGIBLE))


def _nucleus(weights: Row, top_p: float) -> NDArray[np.bool_]:
    """A mask of the fewest entries that add up to `top_p` of the total, and their ties."""
    total = float(weights.sum())
    # Entries below this cannot add up to the part that is cut off, so they need no sorting.
    heaviest = np.sort(weights[weights >= min(1, (1 - top_p) * total / len(weights))])[::-1]
    last = heaviest.cumsum(dtype=np.float64).searchsorted(top_p * total)
    return weights >= float(heaviest[min(int(last), len(heaviest) - 1)])


def top_logprobs(
    logits: Row, token: int, count: int, chosen: Sequence[int] = ()
) -> dict[int, tuple[float, int]]:
    """The log-probability and rank of `token`, of those `chosen`, and of the `count` likeliest."""
    shifted = logits - logits[best_token(logits)]
    log_total = math.log(np.exp(shifted).sum(dtype=np.float64))
    ranks = {own: int(np.count_nonzero(logits > logits[own])) + 1 for own in (token, *chosen)}
    if count := min(count, len(logits)):
        top = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        ranked = top[np.argsort(-logits[top], kind="stable")][:count].tolist()
        ranks |= {other: rank for rank, other in enumerate(ranked, start=1)}
    return {other: (float(shifted[other]) - log_total, rank) for other, rank in ranks.items()}


class Sampler:
    """Draws the tokens of one branch."""

    def __init__(self, request: Request, branch: int, answer: list[int]) -> None:
        """`answer` is the branch's own list of tokens, to which it appends each new one."""
        self._request = request
        self._branch = branch
        self._answer = answer
        self.forced: deque[int] = deque()  # The next tokens, whatever the logits say.
        self._grammar = request.grammar.copy() if request.grammar else None
        self._adjuster = Adjuster.of(request, answer)
        self.takes_best = not self._adjuster and request.params.temperature < _GREEDY_BELOW

    @property
    def may_end(self) -> bool:
        """Whether the answer so far is one that its grammar allows."""
        return self._grammar is None or self._grammar.is_accepting

    def certain_tokens(self) -> list[int]:
        """The next ones, as far as they do not depend on the logits."""
        return [*self.forced] or (self._grammar.forced_tokens() if self._grammar else [])

    def may_end_without(self, tail: str) -> bool:
        """Whether its grammar allows the answer so far, less that text at its end."""
        return self._grammar is None or self._grammar.accepts_without(self._answer, tail.encode())

    def draws(self, positions: range, draft: Sequence[int]) -> list[Draw]:
        """What a runner that draws should do with the logits of these positions.

        Those past the answer's end follow from the draft, and count only if it is right.
        """
        params, grammar, draws = self._request.params, self._grammar, []
        for position in positions:
            if (generated := position + 1 - len(self._request.chain.tokens)) < 0:
                draws.append(Draw(needs_logits=True))
                continue
            assumed = draft[: generated - len(self._answer)]
            if grammar and assumed:
                grammar = grammar.copy() if grammar is self._grammar else grammar
                if grammar.allowed[assumed[-1]]:
                    grammar.consume(assumed[-1])
            adjustment = self._adjuster.after(assumed, grammar) if self._adjuster else None
            rule: tuple[float, float, int, float, float] = 0, 0, 0, 1, 0
            if params.temperature >= _GREEDY_BELOW:
                chance, top_k = uniform(self._request.seed, self._branch, generated), params.top_k
                rule = params.temperature, _cutoff(params), min(top_k, 2**31), params.top_p, chance
            draws.append(Draw(*rule, self._request.needs_logits, adjustment))
        return draws

    def sample(self, logits: Row, drawn: Drawn | None = None) -> int:
        """The answer's next token. `drawn` is the runner's choice, if it makes one."""
        grammar = self._grammar
        if self.forced:
            if grammar:
                grammar.consume(self.forced[0])
            return self.forced.popleft()
        if grammar:
            grammar.require_sound()
        token, fetch_logits = drawn or self._draw(logits)
        if token < 0:
            raise (
                Unsatisfiable(_NONE_ALLOWED)
                if token == NONE_ALLOWED
                else GenerationError(_NOT_FINITE)
            )
        return grammar.advance(token, fetch_logits) if grammar else token

    def _draw(self, logits: Row) -> Drawn:
        request = self._request
        if self._adjuster:
            logits = adjusted(logits, self._adjuster.after((), self._grammar))
        if request.params.temperature < _GREEDY_BELOW:
            return Drawn(best_token(logits), lambda: logits)
        chance = uniform(request.seed, self._branch, len(self._answer))
        return Drawn(draw(logits, request.params, chance), lambda: logits)
