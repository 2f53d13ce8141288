"""Text that varies, such as a date, ahead of text that repeats."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, takewhile
from typing import NamedTuple

from reprise.insight.analysis.causes.base import (
    Example,
    Fix,
    MessageDetector,
    Pair,
    Place,
    full_text,
)
from reprise.insight.replay.entries import PROMPT_ROLE, Entry, Spool
from reprise.insight.replay.log import LogReplay
from reprise.text.chat.conversation import SYSTEM_ROLES
from reprise.text.diff import RESYNC_CHARS, gaps

_SENTINEL = "\0"  # Stands before and after a text.
_LEAD_CHARS = 24
_SAMPLE_CHARS = 60
_MAX_GAPS = 8
_MAX_PLACES = 8  # A fix changes no more than a report can list.
_MAX_SLOTS = 64  # In one message.
_CAPTION = re.compile(r"(?<=[\n\0])\D{6,12}")
_SENTENCE_START = re.compile(r"(?<=[\n\0。])|(?<=[.!?] )")
_WORD_START = re.compile(r"(?<=\s)")

# A message's index, and a regular expression for the text just before a slot in it.
_Key = tuple[int, str]


@dataclass
class _Slot:
    """A place in a message whose text varies."""

    suffixes: Counter[str] = field(default_factory=Counter)  # Texts that have come after it.
    longest: int = 0  # In characters.
    lost: int = 0
    first: "_Difference | None" = None


class _Difference(NamedTuple):
    """Where two texts differ, widened to whole words or sentences."""

    span: range
    lead: str  # A regular expression for the text before it.
    context: str  # That text.
    sample: str
    suffix: str  # The text after it.
    longest: int  # Of its two sides.
    lost: int  # The tokens that agree from here to the next one.


_Pairs = list[tuple[Example, list[_Difference]]]


class VolatileText(MessageDetector):
    """The fix cuts the varying text out of its slots, and appends it to a later message.

    A long difference ahead of not much more common text is uncertain: two requests may just have
    retrieved one passage in common. It counts only if that common text proves to be boilerplate,
    as a closing instruction is.
    """

    cause = "volatile-text"

    def __init__(self, role: str) -> None:
        super().__init__(role)
        self._slots: defaultdict[_Key, _Slot] = defaultdict(_Slot)
        self._uncertain: defaultdict[tuple[int, int], _Pairs] = defaultdict(list)

    def lost_chars(self, pair: Pair) -> int:
        own, other = (_SENTINEL + text + _SENTINEL for text in pair.texts)
        found = list(islice(gaps(own, other), _MAX_GAPS))
        runs = [gap.run for gap in found]
        if found and found[-1].mine.stop + runs[-1] == len(own):
            # What a user has said cannot move past the answer to it.
            runs[-1] += pair.common_after(past_answers=self.role in SYSTEM_ROLES)
        count = max((n for n, run in enumerate(runs, start=1) if run >= pair.min_chars), default=0)
        if not count or self.role == "assistant":
            return 0

        differences = []
        for gap, run in zip(found[:count], runs, strict=False):
            before, after = _margins(own, gap.mine)
            start, stop = gap.mine.start - before, gap.mine.stop + after
            lead, suffix = _lead_pattern(own, start, gap.mine), own[stop : stop + RESYNC_CHARS]
            sample = own[start:stop].strip()[: _SAMPLE_CHARS + 1]
            longest = before + max(len(gap.mine), len(gap.theirs)) + after
            differences.append(
                _Difference(
                    range(start, stop),
                    lead,
                    own[max(0, start - _LEAD_CHARS) : start],
                    sample,
                    suffix,
                    longest,
                    pair.tokens(run),
                )
            )
        lost = sum(runs[:count])
        varied = sum(max(len(gap.mine), len(gap.theirs)) for gap in found[:count])
        if varied >= pair.min_chars and 4 * varied > lost:
            place = message_key(pair.entry, pair.index)
            self._uncertain[place].append((pair.example(), differences))
            return 0
        for difference in differences:
            self._add_slot(pair.index, [difference])
        return lost

    def resolve_uncertain(
        self, log: Spool, misses: Counter[tuple[int, int]], reordered: int
    ) -> None:
        """`misses` counts the requests whose hit ends in each message, by `message_key`.

        If more requests are `reordered` than uncertain, these wait until the order is fixed.
        """
        for place, pairs in self._uncertain.items():
            if len(pairs) < reordered:
                continue
            boilerplate = _boilerplate(log, pairs, misses[place])
            for example, differences in pairs:
                start = 0
                for stop, difference in enumerate(differences, start=1):
                    if difference.suffix in boilerplate:
                        self._add_slot(example.message, differences[start:stop])
                        start = stop
                if start:
                    lost = sum(d.lost for d in differences if d.suffix in boilerplate)
                    self.record(example, lost)

    def fixes(self, replay: LogReplay) -> list[Fix]:
        # Slots with one lead are one place, such as a time at the start of every user's message.
        costs = Counter[str]()
        for (_, lead), slot in self._slots.items():
            costs[lead] += slot.lost
        listed = dict(costs.most_common(_MAX_PLACES))
        places = tuple(map(self._place, listed, listed.values()))
        apply = partial(
            self._apply, {key: own for key, own in self._slots.items() if key[1] in listed}
        )
        fix = partial(Fix, places=places)
        what = "Move what varies"
        if places[1:]:
            what += f" in all {len(places)} places"
        elif places and places[0].sample:
            what += f" (such as “{places[0].sample}”)"
        near = "the prompt" if self.role == PROMPT_ROLE else "the same turn"
        if self.role not in SYSTEM_ROLES:
            return [fix(f"{what} to the end of {near}.", partial(apply, False))]
        if not replay.counts["continued"]:
            return [fix(f"{what} to the end of the last message.", partial(apply, True))]
        # A value that lasts for a conversation can stay ahead of its turns.
        kept = "and leave it there as the conversation goes on"
        return [
            fix(f"{what} to the end of the system prompt.", partial(apply, False)),
            fix(f"{what} to the end of the last message, {kept}.", partial(apply, True)),
        ]

    def _place(self, lead: str, lost: int) -> Place:
        first = next(slot.first for key, slot in self._slots.items() if key[1] == lead)
        assert first
        after = f"after “{first.context.removeprefix(_SENTINEL)}”"
        where = (
            f"{'at the start of' if first.context == _SENTINEL else after + ' in'} {self.subject}"
        )
        return Place(
            where, first.sample[:_SAMPLE_CHARS] + "…" * (len(first.sample) > _SAMPLE_CHARS), lost
        )

    def _add_slot(self, index: int, differences: list[_Difference]) -> None:
        """One slot that spans all these differences."""
        first, last = differences[0], differences[-1]
        slot = self._slots[index, first.lead]
        slot.suffixes[last.suffix] += 1
        slot.longest = max(slot.longest, last.span.start - first.span.start + last.longest)
        slot.lost += last.lost
        slot.first = slot.first or first

    def _apply(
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
                text, cut = _cut_slots(messages[index]["content"], own)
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


def message_key(entry: Entry, index: int) -> tuple[int, int]:
    """A message's place in its application's prompts. Applications differ in their first."""
    return index, hash(entry.messages[0]["content"]) if index else 0


def _boilerplate(log: Spool, pairs: _Pairs, misses: int) -> set[str]:
    """The suffixes that are common and never vary themselves, if most pairs have one."""
    holders: defaultdict[str, set[int]] = defaultdict(set)
    for example, differences in pairs:
        for difference in differences:
            holders[difference.suffix].add(example.number)
    common = min(misses, 2 + misses / 20)
    boilerplate = {suffix for suffix, numbers in holders.items() if len(numbers) >= common}
    for example, differences in pairs if boilerplate else ():
        text = _SENTINEL + log[example.number].messages[example.message]["content"]
        spans = [difference.span for difference in differences]
        boilerplate -= {s for s in boilerplate for r in spans if text.find(s, r.start, r.stop) >= 0}
    covered = set[int]().union(*map(holders.__getitem__, boilerplate))
    requests = {example.number for example, _ in pairs}
    return boilerplate if len(covered) >= 0.8 * len(requests) else set()


def _turn_keys(entry: Entry) -> Iterator[int]:
    """A hash of the conversation up to each of its messages, ignoring system prompts."""
    key = hash((entry.tenant, entry.salt, entry.adapter))
    for message in entry.messages:
        yield (key := hash((key, "" if message["role"] in SYSTEM_ROLES else full_text(message))))


def _joined(*texts: str) -> str:
    return "\n".join(filter(None, texts))


def _lead_pattern(text: str, start: int, gap: range) -> str:
    """A short value with a caption, such as "Score: 0.7", is known by that on any line."""
    caption = _CAPTION.match(text, start, gap.start)
    if caption and len(gap) < _SAMPLE_CHARS:
        return f"(?<=[\n\0])(?={re.escape(caption[0])})"
    return re.escape(text[max(0, start - _LEAD_CHARS) : start])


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


def _cut_slots(content: str, slots: dict[str, _Slot]) -> tuple[str, str]:
    """The text outside its slots, and the text inside them."""
    text, spans = _SENTINEL + content + _SENTINEL, []
    starts = [(m.end(), slot) for lead, slot in slots.items() for m in re.finditer(lead, text)]
    for start, slot in starts[:_MAX_SLOTS]:
        firsts: dict[str, int] = {}
        for stop in range(start, min(start + 2 * slot.longest + 16, len(text))):
            if (suffix := text[stop : stop + RESYNC_CHARS]) in slot.suffixes:
                firsts.setdefault(suffix, stop)
        spans.append((start, max(firsts.values(), default=start)))
    kept, moved, done = [], [], 1
    for start, stop in sorted(spans):
        if stop > max(start, done):
            kept.append(text[done:start])
            moved.append(text[max(start, done) : stop].strip())
            done = stop
    return "".join([*kept, text[done:-1]]), "\n".join(moved)
