"""Where a replica can resume a prompt, to the block, as far as a gateway can tell.

Besides its blocks, a replica reports a *flag* for each that has lost its window or has a state.
"""

from collections.abc import Container, Iterable, Sequence
from functools import partial

from reprise.cache.layout import Layout
from reprise.cache.resume import Rule, StateRule, WindowRule, resume_rules


def flag(hash_: int, kind: type[Rule]) -> int:
    """Flags are negative, so they can share a set with the blocks' hashes."""
    return ~(2 * hash_ + (kind is StateRule))


class Resumption:
    def __init__(self, layout: Layout | None, block_size: int) -> None:
        self._rules = resume_rules(layout, block_size) if layout else []
        self._size = block_size

    def blocks(self, hashes: Sequence[int], held: Container[int], promised: Container[int]) -> int:
        """How many of these cached blocks a hit can have. What is promised counts as there."""

        def has(kind: type[Rule], depth: int) -> bool:
            own = flag(hashes[depth], kind)
            return own in promised or (own not in held if kind is WindowRule else own in held)

        blocks = len(hashes)
        while True:
            end = blocks * self._size
            ends = (rule.last_resumable(end, partial(has, type(rule))) for rule in self._rules)
            if (resumable := min(ends, default=end)) == end:
                return blocks
            blocks = resumable // self._size

    def flags(self, hashes: Sequence[int]) -> list[int]:
        """Those to promise for a hit to be able to end after any of these blocks."""
        return [flag(hash_, type(rule)) for rule in self._rules for hash_ in hashes]

    def flags_at(self, hashes: Sequence[int], points: Iterable[int]) -> set[int]:
        """Those to promise for a hit to be able to end at these positions."""
        needs = ((rule, rule.needs(point)) for point in points for rule in self._rules)
        return {flag(hashes[depth], type(rule)) for rule, depths in needs for depth in depths}
