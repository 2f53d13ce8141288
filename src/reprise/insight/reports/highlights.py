"""A prompt as what was reused, what was lost though it was computed before, and what is new."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np

from reprise.insight.history import WINDOW, windows
from reprise.insight.replay.log import NO_REQUEST, LogReplay
from reprise.text.tokenizer import Tokenizer

_LEAST_WINDOWS = 5  # Fewer in a row are a phrase, or the template's own words.
_ENDS = 45  # Tokens shown at either end of a long run.
_MOST_RUNS = 24
_KINDS: tuple[Literal["reused", "lost", "new"], ...] = ("reused", "lost", "new")


class Run(NamedTuple):
    kind: Literal["reused", "lost", "new"]
    tokens: int
    head: str
    hidden: int = 0  # Tokens between the two.
    tail: str = ""


def coloured(
    replay: LogReplay, number: int, tokenizer: Tokenizer, others: Iterable[int] = ()
) -> list[Run]:
    """It is compared with the earlier requests that it resembles, and with `others`."""
    tokens = replay.log[number].tokens
    assert tokens
    earlier = {*others, *replay.sources.get(number, ()), replay.closest[number]} - {NO_REQUEST}
    own = windows(tokens)
    known = np.zeros(len(own), bool)
    for entry in map(replay.log.__getitem__, earlier):
        assert entry.tokens
        known |= np.isin(own, windows(sum(entry.replies, entry.tokens)))
    kinds = np.full(len(tokens), _KINDS.index("new"))
    for is_known, start, stop in _runs(known.tolist()):
        if is_known and stop - start >= _LEAST_WINDOWS:
            kinds[start : stop + WINDOW - 1] = _KINDS.index("lost")
    kinds[: replay.seen[number]] = _KINDS.index("lost")
    kinds[: replay.hit[number]] = _KINDS.index("reused")

    runs = []
    for kind, start, stop in list(_runs(kinds.tolist()))[:_MOST_RUNS]:
        if (hidden := stop - start - 2 * _ENDS) > _ENDS:
            head, tail = tokens[start : start + _ENDS], tokens[stop - _ENDS : stop]
            shown = tokenizer.decode(head), hidden, tokenizer.decode(tail)
        else:
            shown = tokenizer.decode(tokens[start:stop]), 0, ""
        runs.append(Run(_KINDS[kind], stop - start, *shown))
    return runs


def _runs(values: list[int]) -> Iterator[tuple[int, int, int]]:
    stop = 0
    for value, group in groupby(values):
        start, stop = stop, stop + len(list(group))
        yield value, start, stop
