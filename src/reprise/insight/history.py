"""The prompts that have been seen, whether or not the cache still holds them."""

from array import array
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reprise.cache.chain import Chain
from reprise.cache.labels import ids_of, length_of
from reprise.cache.pool import ROOT, BlockPool
from reprise.cache.sequence import BaseSequence

# A pool matches to the token whatever its blocks' size, and large ones cost less to keep.
BLOCK = 128
WINDOW = 8
_SPACING = 16
_WEIGHTS = np.random.default_rng(0).integers(2**64, size=WINDOW, dtype=np.uint64)


class Run(NamedTuple):
    number: int  # The caller's.
    label: bytes  # Of its last block.


class Recollection(NamedTuple):
    matched: int  # The longest start that it shares with an earlier run of tokens.
    neighbour: int | None  # The number of one such run.
    repeated: int  # About how many of its other tokens stand in earlier runs, elsewhere.
    sources: tuple[Run, ...]  # The runs that had most of those.


class _TextPool(BlockPool):
    """One whose labels are read back as tokens."""

    def continuation(self, chain: Chain, count: int) -> "array[int]":
        """Up to so many tokens that follow the whole chain in some cached prefix."""
        start, chain = len(chain.tokens), chain.copy(len(chain.tokens))
        while len(chain.tokens) < start + count:
            label = chain.label(len(chain.tokens) // chain.block_size)
            block, _ = self.index.relatives(label)
            if block is None or not (more := ids_of(self.index[block])[length_of(label) :]):
                break
            chain.tokens += more
        return chain.tokens[start : start + count]

    def spelling(self, label: bytes) -> "array[int]":
        """The tokens of a cached prefix that reaches this label's end, if there is one."""
        block, _ = self.index.relatives(label)
        parts = []
        while block is not None and block != ROOT:
            parts.append(ids_of(self.index[block]))
            block = self._parents[block]
        return array("I", b"".join(reversed(parts)))


class History:
    """Runs of tokens, each under a root and with the caller's number for it.

    Starts are kept in a pool like the engine's. What follows a difference is recognised by
    *landmarks*: the hashes of one window of tokens in sixteen, chosen by their content.
    """

    def __init__(self, tokens: int = 2**60) -> None:
        self._pool = _TextPool(tokens // BLOCK)
        self._publishers: dict[int, int] = {}  # By block.
        self._landmarks: dict[int, Run] = {}
        self._most_landmarks = tokens // _SPACING

    def recall(self, root: bytes, tokens: Sequence[int]) -> Recollection:
        return self.visit(root, tokens, len(tokens), 0, 0)

    def visit(
        self, root: bytes, tokens: Sequence[int], asked: int, kept: int, number: int
    ) -> Recollection:
        """Recall the tokens, with landmarks up to `asked`, then remember the first `kept`."""
        pool, chain = self._pool, Chain(root, tokens, BLOCK)
        hit = pool.match(chain, len(tokens))
        last = hit.blocks[-1] if hit.blocks and hit.partial_block is None else hit.partial_block
        neighbour = None if last is None else self._publishers[last]
        marks = _landmarks(root, chain.tokens[hit.tokens : asked])
        votes = Counter(map(self._landmarks.get, marks))
        votes.pop(None, 0)
        sources = tuple(source for source, _ in votes.most_common(2) if source is not None)

        kept = min(kept, pool.capacity * BLOCK)
        if kept:
            held = hit if kept == len(tokens) else pool.match(chain, kept)
            pool.allocate(sequence := BaseSequence(chain), held, kept)
            self._publishers.update(dict.fromkeys(sequence.table[len(held.blocks) :], number))
            pool.publish(sequence, held.tokens, kept, last=True)
            pool.free(sequence)
            marks += _landmarks(root, chain.tokens[max(asked, hit.tokens) : kept])
            self._note(marks, Run(number, chain.label((kept - 1) // BLOCK, kept)))
        return Recollection(hit.tokens, neighbour, votes.total() * _SPACING, sources)

    def continuation(self, root: bytes, tokens: Sequence[int], count: int) -> "array[int]":
        """Up to so many tokens that have followed these."""
        return self._pool.continuation(Chain(root, tokens, BLOCK), count)

    def tokens(self, run: Run) -> "array[int]":
        """Empty, once it is forgotten."""
        return self._pool.spelling(run.label)

    def _note(self, marks: list[int], run: Run) -> None:
        self._landmarks.update(dict.fromkeys(marks, run))
        if (surplus := len(self._landmarks) - self._most_landmarks) > 0:
            oldest = surplus + self._most_landmarks // 4
            self._landmarks = dict(islice(self._landmarks.items(), oldest, None))


def windows(tokens: "array[int]") -> NDArray[np.uint64]:
    """A hash of each run of WINDOW tokens."""
    if len(tokens) < WINDOW:
        return np.empty(0, np.uint64)
    return np.correlate(np.frombuffer(tokens, np.uint32).astype(np.uint64), _WEIGHTS)


def _landmarks(root: bytes, tokens: "array[int]") -> list[int]:
    if len(tokens) < _SPACING:
        return []
    hashes = windows(tokens)
    chosen = hashes[hashes < 2**64 // _SPACING] ^ np.uint64(int.from_bytes(root[:7]))
    return list(chosen.tolist())
