"""The hit rate of every size of LRU cache, from one pass.

A block is still there if the blocks used since its last use fit. Those are counted without a cache,
as in Mattson's stack algorithm, but for whole runs of blocks at a time.
"""

from array import array
from bisect import bisect_left

import numpy as np

from reprise.insight.replay.log import LogReplay


class LruCurve:
    def __init__(self, replay: LogReplay) -> None:
        size, whole = replay.cache.block_size, replay.cache.whole_blocks
        tree, recent = _PrefixTree(), _SuffixSums(len(replay.log))
        ahead, tokens = array("q"), array("q")  # For each reused run: newer blocks, and tokens.
        for number, resumable in enumerate(replay.resumable):
            length, shared = replay.stored[number], replay.shared[number] // size
            blocks = length // size if whole else -(-length // size)
            runs = tree.use(replay.closest[number], shared, blocks)
            left = resumable - resumable % size if whole else resumable
            for user, count in runs.items():
                ahead.append(recent.after(user))
                tokens.append(min(left, count * size))
                left -= tokens[-1]
            # What is copied from the start of one more block is as recent as the last run.
            ahead.append(ahead[-1] + tokens[-1] // size if runs else 0)
            tokens.append(left)
            for user, count in runs.items():
                recent.add(user, -count)
            recent.add(number, blocks)
        self._max_blocks = recent.after(-1)
        self._ahead, self._tokens, self._size = np.array(ahead), np.array(tokens), size

    def hit_tokens(self, blocks: int) -> int:
        return int(np.clip((blocks - self._ahead) * self._size, 0, self._tokens).sum())

    def blocks_for(self, share: float) -> int:
        """The smallest cache that has this share of an unlimited one's hits."""
        wanted = share * self._tokens.sum()
        return bisect_left(range(self._max_blocks), wanted, key=self.hit_tokens)


class _PrefixTree:
    """A node for each request, with the blocks that it added, and the last user of each."""

    def __init__(self) -> None:
        self._parents = array("q")
        self._firsts = array("q")
        self._users: list[list[tuple[int, int]]] = []  # (end of run, user), the first run last.

    def use(self, node: int, shared: int, blocks: int) -> dict[int, int]:
        """Add a request that shares blocks with a node. Returns their counts by last user."""
        number, stop, runs = len(self._parents), shared, dict[int, int]()
        self._parents.append(node := self._owner(node, stop))
        self._firsts.append(shared)
        self._users.append([(blocks, number)])
        while stop:
            users, start = self._users[node], self._firsts[node]
            while start < stop and users:
                end, user = users.pop() if users[-1][0] <= stop else users[-1]
                runs[user] = runs.get(user, 0) + min(end, stop) - start
                start = end
            users.append((stop, number))
            stop = self._firsts[node]
            node = self._parents[node]
        return dict(sorted(runs.items(), reverse=True))

    def _owner(self, node: int, blocks: int) -> int:
        """The node, or the ancestor of it, that added the last of its first so many blocks."""
        while blocks and self._firsts[node] >= blocks:
            node = self._parents[node]
        return node


class _SuffixSums:
    """A Fenwick tree of how many blocks each request was the last to use."""

    def __init__(self, length: int) -> None:
        self._sums = [0] * (length + 1)

    def add(self, index: int, amount: int) -> None:
        index += 1
        while index:
            self._sums[index] += amount
            index &= index - 1

    def after(self, index: int) -> int:
        total, index = 0, index + 2
        while index < len(self._sums):
            total += self._sums[index]
            index += index & -index
        return total
