"""Text that varies ahead of text that repeats."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, takewhile

from reprise.insight.causes.suspect import SYSTEM_ROLES, Clue, Fix, Pair, PairSuspect
from reprise.insight.log import PLAIN, Entry
from reprise.insight.playback import Playback
from reprise.text.compare import REJOIN, gaps

_EDGE = "\0"  # Stands before and after a text.
_LEAD = 24
_MOST_GAPS = 8
_MOST_SLOTS = 64
_SENTENCE_START = re.compile(r"(?<=[\n\0。])|(?<=[.!?] )")
_WORD_START = re.compile(r"(?<=\s)")

# A message's index, and the text that leads up to a slot in it.
_Key = tuple[int, str]


@dataclass
class _Slot:
    """A place that varies. It ends where one of its sequels begins."""

    sequels: Counter[str] = field(default_factory=Counter)
    longest: int = 0


@dataclass
class _Doubt:
    """Long differences before one sequel."""

    gaps: list[tuple[str, int]] = field(default_factory=list)  # Lead and length.
    evidence: list[tuple[Clue, int]] = field(default_factory=list)


class Volatile(PairSuspect):
    """A long difference before a run of like length may be just one retrieved passage for another.

    It counts only if that run follows nearly every miss there, as a closing instruction does.
    """

    cause = "volatile-text"

    def __init__(self, role: str) -> None:
        super().__init__(role)
        self._slots: defaultdict[_Key, _Slot] = defaultdict(_Slot)
        self._doubts: defaultdict[tuple[int, int, str], _Doubt] = defaultdict(_Doubt)
        self._example = ""

    def lost(self, pair: Pair) -> int:
        own, other = (_EDGE + text + _EDGE for text in pair.texts)
        found = list(islice(gaps(own, other), _MOST_GAPS))
        runs = [gap.run for gap in found]
        if found and found[-1].mine.stop + runs[-1] == len(own):
            # What a user has said cannot move past the answer to it.
            runs[-1] += pair.behind(past_answers=self.role in SYSTEM_ROLES)
        count = max((n for n, run in enumerate(runs, start=1) if run >= pair.least), default=0)
        if not count or self.role == "assistant":
            return 0

        lost, gaps_seen = sum(runs[:count]), []
        for gap in found[:count]:
            before, after = _margins(own, gap.mine)
            start, stop = gap.mine.start - before, gap.mine.stop + after
            length = before + max(len(gap.mine), len(gap.theirs)) + after
            gaps_seen.append(
                (own[max(0, start - _LEAD) : start], own[stop : stop + REJOIN], length)
            )
            self._example = self._example or own[start:stop].strip()
        varied = sum(max(len(gap.mine), len(gap.theirs)) for gap in found[:count])
        if varied >= pair.least and 4 * varied > lost:
            lead, sequel, length = gaps_seen[0]
            if count == 1:
                doubt = self._doubts[pair.index, opening(pair.entry, pair.index), sequel]
                doubt.gaps.append((lead, length))
                doubt.evidence.append((pair.clue(), round(lost / pair.token_length)))
            return 0
        for lead, sequel, length in gaps_seen:
            self._learn((pair.index, lead), sequel, length)
        return lost

    def settle(self, misses: Counter[tuple[int, int]]) -> None:
        """`misses` counts the requests whose hit ends in each message, by index and `opening`."""
        for (index, start, sequel), doubt in self._doubts.items():
            if len({clue.number for clue, _ in doubt.evidence}) >= 0.8 * misses[index, start]:
                for lead, length in doubt.gaps:
                    self._learn((index, lead), sequel, length)
                for clue, tokens in doubt.evidence:
                    self.note(clue, tokens)

    def fixes(self, playback: Playback) -> list[Fix]:
        ranked = sorted(self._slots.items(), key=lambda item: -item[1].sequels.total())
        slots = dict(ranked[:_MOST_SLOTS])
        example = self._example if len(self._example) <= 60 else self._example[:60] + "…"
        what = f"Move what varies (such as “{example}”)" if example else "Move what varies"
        near = "the prompt" if self.role == PLAIN else "the same turn"
        if self.role not in SYSTEM_ROLES:
            return [Fix(f"{what} to the end of {near}.", partial(self._mend, slots, False))]
        fixes = [Fix(f"{what} to the end of the last message.", partial(self._mend, slots, True))]
        # A value that lasts for a conversation can stay ahead of its turns, so that replies hit.
        if sum(playback.length) > sum(playback.prompt):
            advice = f"{what} to the end of the system prompt."
            fixes.append(Fix(advice, partial(self._mend, slots, False)))
        return fixes

    def _learn(self, key: _Key, sequel: str, length: int) -> None:
        slot = self._slots[key]
        slot.sequels[sequel] += 1
        slot.longest = max(slot.longest, length)

    def _mend(
        self, slots: dict[_Key, _Slot], to_last: bool, entries: Iterable[Entry]
    ) -> Iterable[Entry]:
        indexes = sorted({index for index, _ in slots}, reverse=True)
        for entry in entries:
            messages = list(entry.messages)
            for index in indexes:
                if index >= len(messages) or messages[index]["role"] != self.role:
                    continue
                own = {lead: slot for (at, lead), slot in slots.items() if at == index}
                text, moved = _cut(messages[index]["content"], own)
                if not moved:
                    continue
                turn = takewhile(lambda message: message["role"] == self.role, messages[index:])
                last = len(messages) - 1 if to_last else index + len(list(turn)) - 1
                messages[index] = {**messages[index], "content": text, "emptied": not text}
                content = "\n".join(filter(None, (messages[last]["content"], moved)))
                messages[last] = {**messages[last], "content": content, "emptied": False}
            yield entry.with_messages(messages)


def opening(entry: Entry, index: int) -> int:
    """Tells apart the applications that share a log."""
    return hash(entry.messages[0]["content"]) if index else 0


def _margins(text: str, gap: range) -> tuple[int, int]:
    """How far a difference is from the ends of its sentence if they are near, or of its words."""
    before = after = None
    for boundary in (_SENTENCE_START, _WORD_START):
        starts = list(boundary.finditer(text, max(1, gap.start - 48), gap.start))
        if before is None and starts:
            before = gap.start - starts[-1].start()
        if after is None and (ending := boundary.search(text, gap.stop, gap.stop + 24)):
            after = ending.start() - gap.stop
    return before or 0, min(after or 0, len(text) - 1 - gap.stop)


def _cut(content: str, slots: dict[str, _Slot]) -> tuple[str, str]:
    """A text without what fills its slots, and that."""
    text, spans = _EDGE + content + _EDGE, []
    for lead, slot in slots.items():
        if (found := text.find(lead)) < 0:
            continue
        start, firsts = found + len(lead), dict[str, int]()
        for stop in range(start, min(start + 2 * slot.longest + 16, len(text))):
            if (sequel := text[stop : stop + REJOIN]) in slot.sequels:
                firsts.setdefault(sequel, stop)
        spans.append((start, max(firsts.values(), default=start)))
    kept, moved, done = [], [], 1
    for start, stop in sorted(spans):
        if stop > max(start, done):
            kept.append(text[done:start])
            moved.append(text[max(start, done) : stop].strip())
            done = stop
    return "".join([*kept, text[done:-1]]), "\n".join(moved)
