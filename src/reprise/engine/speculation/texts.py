"""Earlier answers, and finding where the end of a text has occurred before."""

from array import array
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from reprise.cache.labels import FIRST_PICTURE_ID

LONGEST_MATCH = 32  # A longer one is no better evidence.
REALM_TOKENS = 1 << 16  # A search takes about 20 µs for so many.
BREAK = FIRST_PICTURE_ID  # No token is this or more.
_MOST_PLACES = 256  # Of a pair of tokens, only the latest are followed further back.


class Match(NamedTuple):
    length: int
    text: "array[int]"
    end: int  # Where in the text that which followed starts.


def longest_match(tokens: "array[int]", text: "array[int]") -> Match | None:
    """The latest of the longest runs of `text` that the tokens end with, short of its end."""
    known = np.frombuffer(text, np.uint32)
    ends, length = np.flatnonzero(known[:-1] == tokens[-1]), 1
    if not ends.size:
        return None
    while length < min(LONGEST_MATCH, len(tokens)):
        longer = ends[known[ends - length] == tokens[-1 - length]][-_MOST_PLACES:]
        if not longer.size or longer[-1] < length:
            break
        ends, length = longer[longer >= length], length + 1
    return Match(length, text, int(ends[-1]) + 1)


class EarlierAnswers:
    """Each namespace's latest, end to end. A realm's namespaces share its limit."""

    def __init__(self) -> None:
        self._texts: defaultdict[str, dict[bytes, array[int]]] = defaultdict(dict)
        self._sizes: defaultdict[str, int] = defaultdict(int)

    def of(self, realm: str, root: bytes) -> "array[int] | None":
        return self._texts[realm].get(root)

    def add(self, realm: str, root: bytes, answer: "array[int]") -> None:
        texts = self._texts[realm]
        text = texts[root] = texts.pop(root, array("I"))
        text += answer
        text.append(BREAK)
        self._sizes[realm] += len(answer) + 1
        while (excess := self._sizes[realm] - REALM_TOKENS) > 0:
            oldest, before = next(iter(texts.items()))
            # A new array, since a `Match` may point into the old one.
            texts[oldest] = before[max(excess, REALM_TOKENS // 8) :]
            self._sizes[realm] -= len(before) - len(texts[oldest])
            if not texts[oldest]:
                del texts[oldest]

    def forget(self, realm: str | None) -> None:
        for own in list(self._texts) if realm is None else [realm]:
            self._texts.pop(own, None)
            self._sizes.pop(own, None)
