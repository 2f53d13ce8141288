"""The shared prefixes of a log as an icicle chart: tokens across, requests down."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from reprise.insight.history import NO_REQUEST
from reprise.insight.replay.log import LogReplay

_MIN_SHARE = 1 / 150  # Of the requests. A thinner box is not drawn.


class Box(NamedTuple):
    """Tokens that some requests share, and the row of the first of them."""

    start: int
    stop: int
    row: int
    requests: int
    example: int


def shared_boxes(replay: LogReplay) -> Iterator[Box]:
    """Requests form a tree, in which each is a child of the one from which it diverged."""
    forks = [min(pair) for pair in zip(replay.shared, replay.prompt, strict=True)]
    parents: list[int] = []  # The request that first had the last token before the fork.
    for fork, parent in zip(forks, replay.closest, strict=True):
        while parent != NO_REQUEST and forks[parent] >= fork:
            parent = parents[parent]
        parents.append(parent)
    weights, children = [1] * (len(forks) + 1), defaultdict[int, list[int]](list)
    for number in reversed(range(len(forks))):
        weights[parents[number]] += weights[number]
        children[parents[number]].append(number)

    least = max(2, _MIN_SHARE * len(forks))
    todo = [(NO_REQUEST, 0)]
    while todo:
        node, top = todo.pop()
        left = shown = weights[node] - (node == NO_REQUEST)
        start = 0 if node == NO_REQUEST else forks[node]
        # Those that leave first go to the bottom, so the rest stay together.
        for child in sorted(children[node], key=lambda child: (forks[child], weights[child])):
            if shown - left >= least / 2:
                shown = left
            left -= weights[child]
            ends_box = shown - left >= least / 2 or left < 2
            if ends_box and node != NO_REQUEST and forks[child] > start:
                yield Box(start, forks[child], top, left + weights[child], node)
                start = forks[child]
            if weights[child] >= least:
                todo.append((child, top + left))
