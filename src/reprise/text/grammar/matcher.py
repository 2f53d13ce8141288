"""Masking logits, so that an answer stays within its grammar."""

from collections.abc import Callable, Sequence

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from reprise.errors import Unsatisfiable

# With more allowed tokens than this, looking for merges costs too much.
_MAX_FOLLOWERS = 32


class GrammarMatcher:
    """One answer's position in a grammar."""

    def __init__(self, matcher: LLMatcher, vocabulary: LLTokenizer) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        # Whether each token may follow.
        self.allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self._matcher.deep_copy(), self._vocabulary)

    @property
    def is_complete(self) -> bool:
        """Whether nothing but the end may follow."""
        return self._matcher.is_stopped()

    @property
    def is_accepting(self) -> bool:
        """Whether the end may follow."""
        return self._matcher.is_accepting()

    def forced_tokens(self) -> list[int]:
        """Those that must come next, if there is no choice."""
        return self._matcher.compute_ff_tokens() if np.count_nonzero(self.allowed) == 1 else []

    def accepts_without(self, tokens: Sequence[int], tail: bytes) -> bool:
        """Whether the end may come before `tail`, which ends the tokens that were consumed."""
        matcher, taken, count = self._matcher.deep_copy(), b"", 0
        while len(taken) < len(tail) and count < len(tokens):
            count += 1
            taken = self._vocabulary.decode_bytes([tokens[-count]]) + taken
        matcher.rollback(count)
        kept = self._vocabulary.tokenize_bytes(taken[: max(0, len(taken) - len(tail))])
        return matcher.try_consume_tokens(kept) == len(kept) and matcher.is_accepting()

    def require_sound(self) -> None:
        if self._matcher.is_error():
            raise Unsatisfiable(f"The grammar cannot go on: {self._matcher.get_error():.400}")

    def advance(self, token: int, fetch_logits: Callable[[], NDArray[np.float32]]) -> int:
        """Consume the token, or the likeliest longer one if it would merge with all that follows.

        A model that wanted a number may choose a lone space, and then be made to say `true`.
        Sent back, that text would become the token ` true`, and miss the cache from there on.
        """
        self.consume(token)
        if not (merges := self._merges(token)):
            return token
        logits = fetch_logits()
        if merges := [t for t in merges if t < len(logits) and logits[t] > -np.inf]:
            token = max(merges, key=lambda merged: logits[merged])
            self._matcher.rollback(1)
            self.consume(token)
        return token

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)

    def _merges(self, token: int) -> list[int]:
        """The tokens that this one merges into. Empty if some next token leaves it alone."""
        vocabulary = self._vocabulary
        if self._matcher.is_accepting() or np.count_nonzero(self.allowed) > _MAX_FOLLOWERS:
            return []
        own, merges = vocabulary.decode_bytes([token]), []
        for following in np.flatnonzero(self.allowed).tolist():
            if vocabulary.is_special_token(token) or vocabulary.is_special_token(following):
                return []
            first = vocabulary.tokenize_bytes(own + vocabulary.decode_bytes([following]))[0]
            if first == token:
                return []
            if vocabulary.decode_bytes([first]).startswith(own):
                merges.append(first)
        return merges
