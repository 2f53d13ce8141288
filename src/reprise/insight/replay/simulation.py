"""Replaying a trace through the engine's own pool."""

from collections.abc import Sequence

from reprise.cache.chain import Chain
from reprise.cache.eviction import LeastRecent
from reprise.cache.pool import BlockPool
from reprise.cache.sequence import BaseSequence
from reprise.insight.replay.trace import Trace


class Belady(LeastRecent):
    """The optimum: evicts what is next needed latest, which takes knowing the future."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._future: list[list[int]] = []  # For each request, last first: its blocks' next uses.
        next_use: dict[int, int] = {}
        for number, chain in reversed(list(enumerate(trace.chains))):
            self._future.append([next_use.get(id_, len(trace.chains)) for id_ in chain.tokens])
            next_use.update(dict.fromkeys(chain.tokens, number))

    def use(self, blocks: Sequence[int], names: Sequence[int]) -> None:
        self._ranks.update(zip(blocks, (-when for when in self._future.pop()), strict=False))


def hit_tokens(trace: Trace, capacity: int, policy_name: str) -> int:
    """Requests are served one at a time, and their answers take no room."""
    pool = BlockPool(capacity, Belady(trace) if policy_name == "belady" else policy_name)
    return sum(serve(pool, chain) for chain in trace.chains) * trace.block_size


def serve(pool: BlockPool, chain: Chain) -> int:
    """The blocks that hit."""
    blocks = min(len(chain.tokens), pool.capacity)
    hit = pool.match(chain, blocks)
    pool.allocate(sequence := BaseSequence(chain), hit, blocks)
    pool.publish(sequence, hit.tokens, blocks)
    pool.free(sequence)
    return hit.tokens
