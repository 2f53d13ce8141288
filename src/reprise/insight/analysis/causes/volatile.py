"""Text that varies ahead of text that repeats."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, takewhile
from typing import NamedTuple

from reprise.insight.analysis.causes.base import SYSTEM_ROLES, Clue, Fix, Pair, PairSuspect, said
from reprise.insight.replay.entries import PROMPT_ROLE, Entry, Spool
from reprise.insight.replay.log import LogReplay
from reprise.text.diff import RESYNC_CHARS, gaps

_EDGE = "\0"  # Stands before and after a text.
_LEAD = 24
_EXAMPLE = 60
_MOST_GAPS = 8
_MOST_SLOTS = 64
_CAPTION = re.compile(r"(?<=[\n\0])\D{6,12}")
_SENTENCE_START = re.compile(r"(?<=[\n\0。])|(?<=[.!?] )")
_WORD_START = re.compile(r"(?<=\s)")

# A message's index, and a pattern for the text that leads up to a slot in it.
_Key = tuple[int, str]


@dataclass
class _Slot:
    """A place that varies. It ends where one of its sequels begins."""

    sequels: Counter[str] = field(default_factory=Counter)
    longest: int = 0


class _Difference(NamedTuple):
    """Widened to whole words, or sentences."""

    span: range
    lead: str
    sample: str
    sequel: str
    longest: int  # Of its two sides.
    lost: int  # The tokens that agree from here to the next one.


class Volatile(PairSuspect):
    """A long difference before a run of like length may be just one retrieved passage for another.

    Such a pair is a *doubt*. It counts if the run is a *fixture*, as a closing instruction is.
    """

    cause = "volatile-text"

    def __init__(self, role: str) -> None:
        super().__init__(role)
        self._slots: defaultdict[_Key, _Slot] = defaultdict(_Slot)
        self._doubts: defaultdict[tuple[int, int], list[tuple[Clue, list[_Difference]]]]
        self._doubts = defaultdict(list)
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

        differences = []
        for gap, run in zip(found[:count], runs, strict=False):
            before, after = _margins(own, gap.mine)
            start, stop = gap.mine.start - before, gap.mine.stop + after
            lead, sequel = _lead(own, start, gap.mine), own[stop : stop + RESYNC_CHARS]
            sample = own[start:stop].strip()[: _EXAMPLE + 1]
            longest = before + max(len(gap.mine), len(gap.theirs)) + after
            differences.append(
                _Difference(range(start, stop), lead, sample, sequel, longest, pair.tokens(run))
            )
        lost = sum(runs[:count])
        varied = sum(max(len(gap.mine), len(gap.theirs)) for gap in found[:count])
        if varied >= pair.least and 4 * varied > lost:
            place = pair.index, opening(pair.entry, pair.index)
            self._doubts[place].append((pair.clue(), differences))
            return 0
        for difference in differences:
            self._learn(pair.index, [difference])
        return lost

    def settle(self, log: Spool, misses: Counter[tuple[int, int]], shuffled: int) -> None:
        """`misses` counts the requests whose hit ends in each message, by index and `opening`.

        Where more are `shuffled` than in doubt, the doubts wait until that is mended.
        """
        for place, doubts in self._doubts.items():
            if len(doubts) < shuffled:
                continue
            fixtures = _fixtures(log, doubts, misses[place])
            for clue, differences in doubts:
                start = 0
                for stop, difference in enumerate(differences, start=1):
                    if difference.sequel in fixtures:
                        self._learn(clue.message, differences[start:stop])
                        start = stop
                if start:
                    self.note(clue, sum(d.lost for d in differences if d.sequel in fixtures))

    def fixes(self, replay: LogReplay) -> list[Fix]:
        ranked = sorted(self._slots.items(), key=lambda item: -item[1].sequels.total())
        mend = partial(self._mend, dict(ranked[:_MOST_SLOTS]))
        example = self._example[:_EXAMPLE] + "…" * (len(self._example) > _EXAMPLE)
        what = f"Move what varies (such as “{example}”)" if example else "Move what varies"
        near = "the prompt" if self.role == PROMPT_ROLE else "the same turn"
        if self.role not in SYSTEM_ROLES:
            return [Fix(f"{what} to the end of {near}.", partial(mend, False))]
        if not replay.tally["continued"]:
            return [Fix(f"{what} to the end of the last message.", partial(mend, True))]
        # A value that lasts for a conversation can stay ahead of its turns.
        kept = "and leave it there as the conversation goes on"
        return [
            Fix(f"{what} to the end of the system prompt.", partial(mend, False)),
            Fix(f"{what} to the end of the last message, {kept}.", partial(mend, True)),
        ]

    def _learn(self, index: int, differences: list[_Difference]) -> None:
        """They are one slot, with all that is between them."""
        first, last = differences[0], differences[-1]
        slot = self._slots[index, first.lead]
        slot.sequels[last.sequel] += 1
        slot.longest = max(slot.longest, last.span.start - first.span.start + last.longest)
        self._example = self._example or first.sample

    def _mend(
        self, slots: dict[_Key, _Slot], to_last: bool, entries: Iterable[Entry]
    ) -> Iterator[Entry]:
        by_index: defaultdict[int, dict[str, _Slot]] = defaultdict(dict)
        for (index, lead), slot in sorted(slots.items(), key=lambda item: item[0]):
            by_index[index][lead] = slot
        # What has been put at the ends of a conversation's messages, by its turns.
        endings: dict[int, dict[int, str]] = {}
        for entry in entries:
            messages, moved = list(entry.messages), dict[int, str]()
            for index, own in by_index.items():
                if index >= len(messages) or messages[index]["role"] != self.role:
                    continue
                text, cut = _cut(messages[index]["content"], own)
                if cut:
                    turn = takewhile(lambda message: message["role"] == self.role, messages[index:])
                    last = len(messages) - 1 if to_last else index + len(list(turn)) - 1
                    messages[index] = {**messages[index], "content": text, "emptied": not text}
                    moved[last] = _joined(moved.get(last, ""), cut)
            if to_last and moved:
                *earlier, whole = _turn_keys(entry)
                moved |= next(filter(None, map(endings.get, reversed(earlier))), {})
                endings[whole] = moved
            for index, text in moved.items():
                content = _joined(messages[index]["content"], text)
                messages[index] = {**messages[index], "content": content, "emptied": False}
            yield entry.with_messages(messages)


def opening(entry: Entry, index: int) -> int:
    """Tells apart the applications that share a log."""
    return hash(entry.messages[0]["content"]) if index else 0


def _fixtures(log: Spool, doubts: list[tuple[Clue, list[_Difference]]], misses: int) -> set[str]:
    """Sequels that are common and never vary themselves, if nearly every doubt has one."""
    holders: defaultdict[str, set[int]] = defaultdict(set)
    for clue, differences in doubts:
        for difference in differences:
            holders[difference.sequel].add(clue.number)
    fixtures = {s for s, numbers in holders.items() if len(numbers) >= min(misses, 2 + misses / 20)}
    for clue, differences in doubts if fixtures else ():
        text = _EDGE + log[clue.number].messages[clue.message]["content"]
        spans = [difference.span for difference in differences]
        fixtures -= {s for s in fixtures for r in spans if text.find(s, r.start, r.stop) >= 0}
    covered = set[int]().union(*map(holders.__getitem__, fixtures))
    return fixtures if len(covered) >= 0.8 * len({clue.number for clue, _ in doubts}) else set()


def _turn_keys(entry: Entry) -> Iterator[int]:
    """One for each start of a conversation, whatever its system prompt says."""
    key = hash((entry.tenant, entry.salt))
    for message in entry.messages:
        yield (key := hash((key, "" if message["role"] in SYSTEM_ROLES else said(message))))


def _joined(*texts: str) -> str:
    return "\n".join(filter(None, texts))


def _lead(text: str, start: int, gap: range) -> str:
    """A short value with a caption, such as "Score: 0.7", is known by that on any line."""
    caption = _CAPTION.match(text, start, gap.start)
    if caption and len(gap) < _EXAMPLE:
        return f"(?<=[\n\0])(?={re.escape(caption[0])})"
    return re.escape(text[max(0, start - _LEAD) : start])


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
    starts = [(m.end(), slot) for lead, slot in slots.items() for m in re.finditer(lead, text)]
    for start, slot in starts[:_MOST_SLOTS]:
        firsts: dict[str, int] = {}
        for stop in range(start, min(start + 2 * slot.longest + 16, len(text))):
            if (sequel := text[stop : stop + RESYNC_CHARS]) in slot.sequels:
                firsts.setdefault(sequel, stop)
        spans.append((start, max(firsts.values(), default=start)))
    kept, moved, done = [], [], 1
    for start, stop in sorted(spans):
        if stop > max(start, done):
            kept.append(text[done:start])
            moved.append(text[max(start, done) : stop].strip())
            done = stop
    return "".join([*kept, text[done:-1]]), "\n".join(moved)
