"""Prompt lookup: drafting an answer's next tokens from where its last few occurred before."""

from array import array
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from reprise.json_settings import SpeculativeConfig


class Drafter:
    """It guesses at every step, which is cheap, but proposes a draft only after a right guess."""

    def __init__(self, settings: "SpeculativeConfig") -> None:
        self._settings = settings
        self._guessed_at = 0
        self._guess: list[int] = []

    def propose(self, tokens: "array[int]", limit: int) -> list[int]:
        """At most `limit` tokens that may follow."""
        actual = tokens[self._guessed_at : self._guessed_at + len(self._guess)].tolist()
        # A guess that was only partly right has usually run past the end of a quotation.
        trusted = bool(actual) and actual == self._guess[: len(actual)]
        self._guessed_at, self._guess = len(tokens), self._look_up(tokens)
        return self._guess[:limit] if trusted else []

    def _look_up(self, tokens: "array[int]") -> list[int]:
        """What followed the latest occurrence of the longest suffix that has occurred before."""
        settings, width, text = self._settings, tokens.itemsize, tokens.tobytes()
        following = None
        for length in range(settings.prompt_lookup_min, settings.prompt_lookup_max + 1):
            suffix = text[-length * width :]
            at = text.rfind(suffix, 0, len(text) - width)
            while at > 0 and at % width:
                at = text.rfind(suffix, 0, at + len(suffix) - 1)
            if at < 0:
                break
            following = at // width + length
        if following is None:
            return []
        # A match near the end means that the text repeats, so the guess repeats too.
        period = len(tokens) - following
        return [tokens[following + i % period] for i in range(settings.num_speculative_tokens)]
