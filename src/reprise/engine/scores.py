"""Keeping the scores of prompts' tokens, so that a request for them can hit too.

A score comes from logits, which a hit skips. So a request for its prompt's scores hits only as far
as an earlier one has left them here. By law 1 they are the very scores that it would compute.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable
from itertools import takewhile

from reprise.engine.branch import Branch, RequestState
from reprise.engine.observer import Observer
from reprise.engine.request import Request
from reprise.outputs import Scores

REALM_BYTES = 64 << 20  # For each realm, so that no tenant can evict another's.
_ROW_BYTES, _SCORE_BYTES = 500, 200  # About what Python's objects take.


class ScoreCache(Observer):
    """The least recently used go first."""

    def __init__(self) -> None:
        self._rows: defaultdict[str, OrderedDict[Hashable, Scores]] = defaultdict(OrderedDict)
        self._bytes: Counter[str] = Counter()
        self._waiting: set[Branch] = set()

    def find(self, request: Request, start: int = 1) -> list[Scores]:
        """The scores of the prompt's tokens from `start` on, as far as they are known."""
        rows = self._rows[request.options.namespace.realm]
        keys = (_key(request, position) for position in range(start, len(request.chain.tokens)))
        known = list(takewhile(rows.__contains__, keys))
        for key in reversed(known):  # A prefix outlasts what follows it.
            rows.move_to_end(key)
        return [rows[key].copy() for key in known]

    def add_waiting(self, branch: Branch) -> None:
        if branch.sequence.scores_prompt and branch.sequence.reads_cache:
            self._waiting.add(branch)

    def supply_waiting(self) -> None:
        """Before each plan, since a burst's first prompt may just have scored what they share."""
        for branch in self._waiting:
            assert branch.prompt_logprobs
            if not branch.sequence.fetching:
                branch.reuse_scores(self.find(branch.request, len(branch.prompt_logprobs)))

    def save(self, branch: Branch, start: int) -> None:
        """Keep the scores that a branch has computed, from position `start` on."""
        if not branch.prompt_logprobs or not branch.sequence.writes_cache:
            return
        realm = branch.request.options.namespace.realm
        rows = self._rows[realm]
        for position, row in enumerate(branch.prompt_logprobs[start:], start):
            if row and (key := _key(branch.request, position)) not in rows:
                rows[key] = row.copy()
                self._bytes[realm] += _size(row)
        while self._bytes[realm] > REALM_BYTES:
            self._bytes[realm] -= _size(rows.popitem(last=False)[1])

    def on_admit(self, state: RequestState, restored: Counter[str]) -> None:
        self._waiting.discard(state.branches[0])

    def on_finish(self, state: RequestState, reason: str) -> None:
        self._waiting.discard(state.branches[0])

    def on_cache_cleared(self, tenant: str | None, wholly: bool) -> None:
        for realm in list(self._rows) if tenant is None else [tenant]:
            self._rows.pop(realm, None)
            self._bytes.pop(realm, None)


def _key(request: Request, position: int) -> Hashable:
    """The label stands for the namespace, and all the tokens up to this one."""
    chain, params = request.chain, request.params
    label = chain.label(position // chain.block_size, position + 1)
    return label, params.prompt_logprobs, params.detokenize


def _size(row: Scores) -> int:
    return _ROW_BYTES + _SCORE_BYTES * len(row)
