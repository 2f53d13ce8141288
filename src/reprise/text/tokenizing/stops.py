"""Finding stop strings in streamed text."""

import re
from collections.abc import Callable, Sequence


def safe_length(text: str, strings: Sequence[str]) -> int:
    """The length of the text, less any ending that could grow into one of the strings."""
    safe = len(text)
    for string in strings:
        start = text.find(string[0], max(0, len(text) - len(string) + 1))
        while 0 <= start < safe and not string.startswith(text[start:]):
            start = text.find(string[0], start + 1)
        if start >= 0:
            safe = min(safe, start)
    return safe


class StopScanner:
    """Releases text up to the first stop string, and never a part of one."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""

    def release(self) -> str:
        """What is held back, for when the text that follows it may not be cut."""
        held, self._held = self._held, ""
        return held

    def scan(
        self, text: str, final: bool, may_drop: Callable[[str], bool] = lambda _: True
    ) -> tuple[str, str | None]:
        """The text that can go out now, and the stop string if one has just ended.

        `may_drop` says whether the answer can do without so much of its end.
        """
        if not self._stops:
            return text, None
        text = self._held + text
        found = [
            (match.end(), match.start(), stop)
            for stop in self._stops
            if stop in text
            for match in re.finditer(re.escape(stop), text)
        ]
        for end, start, stop in sorted(found):
            cut = end if self._include_stop else start
            if may_drop(text[cut:]):
                return text[:cut], stop
        safe = len(text) if final else safe_length(text, self._stops)
        self._held = text[safe:]
        return text[:safe], None
