"""Guessing an answer's next tokens from where its last few occurred before."""

from array import array

from reprise.config import SpeculativeConfig


class Drafter:
    """Guesses at every step, which is free, but asks for a check only while it guesses right."""

    def __init__(self, settings: SpeculativeConfig) -> None:
        self._settings = settings
        self._guessed_at = 0
        self._guess: list[int] = []

    def propose(self, tokens: "array[int]", limit: int) -> list[int]:
        """At most `limit` tokens that may follow."""
        came = tokens[self._guessed_at : self._guessed_at + len(self._guess)].tolist()
        # A draft that was half right has usually met the end of a quotation.
        trusted = bool(came) and came == self._guess[: len(came)]
        self._guessed_at, self._guess = len(tokens), self._look_up(tokens)
        return self._guess[:limit] if trusted else []

    def _look_up(self, tokens: "array[int]") -> list[int]:
        """What followed the latest occurrence of the longest ending that has occurred before."""
        settings, width, text = self._settings, tokens.itemsize, tokens.tobytes()
        following = None
        for length in range(settings.prompt_lookup_min, settings.prompt_lookup_max + 1):
            ending = text[-length * width :]
            at = text.rfind(ending, 0, len(text) - width)
            while at > 0 and at % width:
                at = text.rfind(ending, 0, at + len(ending) - 1)
            if at < 0:
                break
            following = at // width + length
        if following is None:
            return []
        # A match near the end is a loop, which is guessed to go round again.
        period = len(tokens) - following
        return [tokens[following + i % period] for i in range(settings.num_speculative_tokens)]
