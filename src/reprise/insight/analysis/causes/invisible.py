"""Texts that look the same, but differ in white space, line ends or Unicode form."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import lru_cache, partial

from reprise.insight.analysis.causes.base import Fix, MessageDetector, Pair, rewrite_fix
from reprise.insight.replay.log import LogReplay
from reprise.text.diff import common_prefix_len

_ZERO_WIDTH = "\xad\u200b-\u200f\u202a-\u202e\u2060\ufeff"
_BLANK = re.compile(f"[\\s{_ZERO_WIDTH}]+")
# Ways to clean a text, in the order in which they are applied: the gentlest first.
_STEPS: dict[str, Callable[[str], str]] = {
    "use LF for line ends": partial(re.compile(r"\r\n?").sub, "\n"),
    "normalize to Unicode NFC": partial(unicodedata.normalize, "NFC"),
    "remove zero-width characters": partial(re.compile(f"[{_ZERO_WIDTH}]").sub, ""),
    "use plain spaces for tabs and no-break ones": partial(re.compile(r"[^\S\r\n ]").sub, " "),
    "strip white space from both ends": str.strip,
    "strip spaces from the end of each line": lambda text: "\n".join(
        line.rstrip(" ") for line in text.split("\n")
    ),
    "use one blank line at most": partial(re.compile(r"\n{3,}").sub, "\n\n"),
    "collapse runs of spaces": partial(re.compile(" {2,}").sub, " "),
    "normalize to Unicode NFKC": partial(unicodedata.normalize, "NFKC"),
    "collapse all white space, line ends too": lambda text: " ".join(text.split()),
}
_MAX_SEARCHES = 50  # For further steps. Each cleans two texts a dozen times.


def canonical(text: str) -> str:
    """Equal for texts that differ only invisibly."""
    return _BLANK.sub("", unicodedata.normalize("NFKD", text))


class InvisibleDifferences(MessageDetector):
    cause = "invisible-difference"

    def __init__(self, role: str) -> None:
        super().__init__(role)
        self._steps: set[str] = set()
        self._searches = 0

    def lost_chars(self, pair: Pair) -> int:
        own, other = (canonical(text[pair.start : pair.start + 200])[:4] for text in pair.texts)
        if own != other or pair.texts[0] == pair.texts[1]:
            return 0
        own, other = (_cleaned(_STEPS, text) for text in pair.texts)
        lost = common_prefix_len(own, other) - len(_cleaned(_STEPS, pair.texts[0][: pair.start]))
        lost += pair.common_after() if own == other else 0
        if lost < pair.min_chars:
            return 0
        self._choose_steps(*pair.texts)
        return lost

    def fixes(self, replay: LogReplay) -> list[Fix]:
        steps = [step for step in _STEPS if step in self._steps]
        advice = f"Clean the text of {self.subject} before sending it: {'; '.join(steps)}."
        return [rewrite_fix(advice, self.role, lru_cache(256)(partial(_cleaned, steps)))]

    def _choose_steps(self, own: str, other: str) -> None:
        """Add the fewest and gentlest steps that do as well on these texts as all would."""

        def agreement(steps: set[str]) -> tuple[int, bool]:
            a, b = _cleaned(steps, own), _cleaned(steps, other)
            return len(canonical(a[: common_prefix_len(a, b)])), a == b

        if self._searches == _MAX_SEARCHES:
            return
        if agreement(self._steps) >= (best := agreement({*_STEPS})):
            return
        self._searches += 1
        needed = set(_STEPS)
        for step in reversed(_STEPS):
            if step not in self._steps and agreement(needed - {step}) >= best:
                needed.remove(step)
        self._steps = needed


def _cleaned(steps: Iterable[str], text: str) -> str:
    for name, step in _STEPS.items():
        text = step(text) if name in steps else text
    return text
