"""Finding the reason for each miss of a running engine."""

import time
from collections import Counter, defaultdict

from reprise.engine.engine import Engine
from reprise.engine.request import Request
from reprise.engine.sequence import Sequence
from reprise.engine.witness import Witness
from reprise.insight.history import History
from reprise.insight.live.ledger import Ledger, Miss
from reprise.insight.live.verdict import REASONS, Stop, Verdict, holders, judge, stop_of
from reprise.text.tokenizer import Tokenizer

# For each tenant. A token takes about 15 bytes here, and tens of kilobytes in the pool.
HISTORY_TOKENS = 2**21
HISTORY_POOLS = 4


class Watch(Witness):
    """For the engine's thread. Tenants stay apart here, even where they share a cache."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer | None) -> None:
        pool_tokens = engine.scheduler.pool.capacity * engine.config.block_size
        remembered = max(HISTORY_TOKENS, HISTORY_POOLS * pool_tokens)
        self.missed = Counter(dict.fromkeys(REASONS, 0))
        self.ledgers: defaultdict[str, Ledger] = defaultdict(Ledger)
        self.tokenizer = tokenizer
        self._stores_states = bool(engine.tiers and engine.tiers.has_states)
        self._histories: defaultdict[str, History] = defaultdict(lambda: History(remembered))

    def explain(self, request: Request, hit: int, reach: int, reads: bool) -> Verdict:
        """`reach` is how far the pool has the prompt's blocks."""
        if self._stores_states:
            size = request.chain.block_size
            reach = max((blocks * size for blocks, _ in holders(request, reach)), default=reach)
        return judge(request, hit, reach, reads, self._histories[request.terms.tenant])

    def admitted(self, request: Request, sequence: Sequence, restored: Counter[str]) -> None:
        chain, hit, now = request.chain, request.result.num_cached_tokens, time.time()
        reads = sequence.reads_cache and _may_read(request)
        verdict = self.explain(request, hit, sequence.reach, reads)
        self.missed.update(verdict.missed)
        ledger = self.ledgers[request.terms.tenant]
        ledger.count(now, "asked", {"requests": 1, "tokens": len(chain.tokens)})
        ledger.count(now, "reused", {"memory": hit - restored.total(), **restored})
        ledger.count(now, "missed", verdict.missed)
        ledger.count_hit(now, chain, hit)
        if verdict.reason in ("diverged", "evicted", "not_resumable") or not _is_hit(request):
            # The text of a request that asks not to be stored is not kept here either.
            kept = sequence.writes_cache
            stop = stop_of(request, hit, verdict, self.tokenizer) if kept else Stop()
            miss = Miss(chain.root, now, len(chain.tokens), hit, verdict.reason, stop)
            ledger.misses.append(miss)

    def answering(self, request: Request, sequence: Sequence) -> None:
        wait = request.result.metrics.first_token_latency
        self.ledgers[request.terms.tenant].count_wait(time.time(), wait, _is_hit(request))
        self._remember(request, sequence)

    def leaving(self, request: Request, sequence: Sequence) -> None:
        self._remember(request, sequence)

    def cleared(self, tenant: str | None, wholly: bool) -> None:
        """Text that is dropped from the cache must not be shown again."""
        for name, ledger in self.ledgers.items():
            if tenant in (None, name):
                self._histories.pop(name, None)
                ledger.misses.clear()
                ledger.prefixes.clear()

    def _remember(self, request: Request, sequence: Sequence) -> None:
        if sequence.writes_cache and sequence.computed:
            tokens = sequence.chain.tokens[: sequence.computed]
            history = self._histories[request.terms.tenant]
            history.visit(request.chain.root, tokens, 0, len(tokens), 0)


def _may_read(request: Request) -> bool:
    return request.params.prompt_logprobs is None


def _is_hit(request: Request) -> bool:
    return 2 * request.result.num_cached_tokens >= len(request.chain.tokens)
