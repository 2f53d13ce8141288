"""Guessing how one answer goes on, and how likely each guess is."""

from array import array
from typing import NamedTuple

from reprise.cache.index import PrefixIndex
from reprise.engine.branch import Branch
from reprise.engine.speculation.texts import (
    BREAK,
    LONGEST_MATCH,
    EarlierAnswers,
    Match,
    longest_match,
)

# The chance that a match of 1, 2 to 3, 4 to 7, … 32 or more tokens goes on for one more, until an
# answer's own record says otherwise. Each counts for as much as the record of two misses.
_PRIOR_ODDS = 0.1, 0.25, 0.5, 0.75, 0.88, 0.95
_PRIOR_MISSES = 2
_SURE_MATCH = 16  # From this length on, no better one is looked for.
_CACHED_TOKENS = 64  # That are read from the index at a time.


class Guess(NamedTuple):
    tokens: list[int]
    odds: list[float]  # For each, that it and all before it are right.


class Drafter:
    """It follows a match for as long as that is right, and keeps score even when it is not used."""

    def __init__(
        self, branch: Branch, index: PrefixIndex, answers: EarlierAnswers, shortest: int
    ) -> None:
        self._branch, self._index, self._answers, self._shortest = branch, index, answers, shortest
        self._tokens = branch.sequence.chain.tokens
        self._seen = self._searched = len(branch.request.chain.tokens)
        self._match: Match | None = None
        self._may_repeat = branch.sequence.reads_cache  # Whether the index may know all so far.
        self._misses = [_PRIOR_MISSES] * len(_PRIOR_ODDS)
        self._tries = [_PRIOR_MISSES / (1 - odds) for odds in _PRIOR_ODDS]

    def guess(self, most: int, floor: float, patience: int) -> Guess:
        """As far as the odds stay above the floor. It searches once in `patience` tokens."""
        self._follow()
        is_sure = self._match and self._match.length >= _SURE_MATCH
        if self._may_repeat or (not is_sure and self._seen - self._searched >= patience):
            self._search()
        certain = self._branch.sampler.certain_tokens()[:most]
        matched = self._continuation(most, floor, len(certain))
        if certain and matched.tokens[: len(certain)] != certain:
            return Guess(certain, [1] * len(certain))
        return matched

    def _follow(self) -> None:
        """Score the match on the tokens that have come since the last call."""
        if self._match:
            length, text, end = self._match
            for token in self._tokens[self._seen :]:
                if end == len(text):
                    length = 0
                    break
                self._tries[kind := _kind(length)] += 1
                if token != text[end]:
                    self._misses[kind], length = self._misses[kind] + 1, 0
                    break
                length, end = length + 1, end + 1
            self._match = Match(length, text, end) if length else None
        self._seen = len(self._tokens)

    def _search(self) -> None:
        self._searched, branch = self._seen, self._branch
        if self._may_repeat and (cached := self._cached()):
            # A greedy answer to the same prompt is the same. A sampled one must show that it is.
            is_greedy = not branch.request.params.temperature
            self._match = Match(len(branch.token_ids) + 1 + LONGEST_MATCH * is_greedy, cached, 0)
            return
        self._may_repeat, texts = False, [self._tokens]
        namespace = branch.request.options.namespace.realm, branch.sequence.chain.root
        if branch.sequence.reads_cache and (answers := self._answers.of(*namespace)):
            texts.append(answers)
        found = (self._match, *(longest_match(self._tokens, text) for text in texts))
        self._match = max(filter(None, found), key=lambda match: match.length, default=None)

    def _cached(self) -> "array[int]":
        """What has followed this very prefix before."""
        chain = self._branch.sequence.chain
        label = chain.label(self._seen // chain.block_size, self._seen)
        return self._index.continuation(label, _CACHED_TOKENS)

    def _continuation(self, most: int, floor: float, certain: int) -> Guess:
        guess, chance = Guess([], []), 1.0
        if not self._match or self._match.length < self._shortest:
            return guess
        (length, text, end), ends = self._match, self._branch.request.end_tokens
        ahead = text[end : end + most]
        if text is self._tokens:  # A match near the end means that the text repeats.
            ahead = (ahead * (1 + most // len(ahead)))[:most]
        for number, token in enumerate(ahead):
            if number >= certain:
                kind = _kind(length + number)
                chance *= 1 - self._misses[kind] / self._tries[kind]
            if chance <= floor or token >= BREAK or token in ends:
                break
            guess.tokens.append(token)
            guess.odds.append(chance)
        return guess


def _kind(length: int) -> int:
    return min(length, LONGEST_MATCH).bit_length() - 1
