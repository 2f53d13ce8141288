"""Where in a prompt later ones are likely to resume."""

from array import array
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from reprise.cache.sequence import RetentionPriority

INTERVAL = 2048
MESSAGES = 16  # The last so many boundaries are kept, and the first.


@dataclass(frozen=True)
class Boundaries:
    """Messages are found by their tokens, so a chat that is sent as a plain prompt has them too."""

    ends: Collection[int]  # Of a turn.
    special: Collection[int]

    def resume_points(self, prompt: "array[int]") -> dict[int, RetentionPriority]:
        boundaries = self.find(prompt)
        likely = [*range(INTERVAL, len(prompt), INTERVAL), *boundaries[-MESSAGES:]]
        # The system prompt, the last message that is sent again as it is, and a repeat of it all.
        lasting = [*boundaries[:1], *boundaries[-1:], len(prompt) - 1]
        return dict.fromkeys(likely, RetentionPriority.MEDIUM) | dict.fromkeys(
            lasting, RetentionPriority.HIGH
        )

    def find(self, prompt: "array[int]") -> list[int]:
        """After each end of a turn, or after the token that opens the next if that is close."""
        found = set()
        for token in self.ends:
            after = 0
            with suppress(ValueError):
                while after := prompt.index(token, after) + 1:
                    following = enumerate(prompt[after : after + 2], start=after + 1)
                    found.add(next((end for end, id_ in following if id_ in self.special), after))
        return sorted(position for position in found if position < len(prompt))
