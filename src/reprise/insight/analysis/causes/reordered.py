"""The same parts in another order: JSON keys, passages, or whole messages."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import pairwise, takewhile

from reprise.insight.analysis.causes.base import Fix, MessageDetector, Pair, full_text, rewrite_fix
from reprise.insight.replay.entries import Entry
from reprise.insight.replay.log import LogReplay
from reprise.text.diff import common_prefix_len

_OBJECT_START = re.compile(r'\{\s*"')
_STRING = r'"(?:[^"\\]|\\.)*+"'
_KEY = re.compile(rf"({_STRING})(\s*:)?")
_FLAT = rf'{_STRING}|[^{{}}"]'
# A member of a JSON array: a string, or an object that is two deep at most.
_ITEM = re.compile(
    rf"(?:(?<=[\[,])|(?<=, ))(?:\{{(?:{_FLAT}|\{{(?:{_FLAT})*+\}})*+\}}|{_STRING}(?=[,\]]))"
)
_LINE = re.compile(r"[^\r\n]*\S")
_SENTENCE = re.compile(r'\S(?:[^\r\n.!?]|[.!?](?![\s"]))*[.!?]?')
# Such as "[3] " or "Passage 3: ", which may stay behind when its passage moves.
_NUMBERING = re.compile(r"[^\w\n]*(?:[\w =\"]{0,24}?)\d{1,4}(?:\.\d+)?(?:[^\w\s]{1,3} *| )")
_MIN_PASSAGE_CHARS = 24
_MAX_DISTANCE = 16  # Passages further apart than this are not compared.


class ReorderedKeys(MessageDetector):
    cause = "reordered"

    def lost_chars(self, pair: Pair) -> int:
        if not _OBJECT_START.search(pair.texts[0], 0, pair.start + 1):
            return 0
        own, other = ([key for key, colon in _KEY.findall(text) if colon] for text in pair.texts)
        if own == other:
            return 0
        a, b = map(_with_sorted_keys, pair.texts)
        gained = (len(pair.texts[0]) - pair.start) - (len(a) - common_prefix_len(a, b))
        gained += pair.common_after() if a == b else 0
        return gained if gained >= pair.min_chars else 0

    def fixes(self, replay: LogReplay) -> list[Fix]:
        advice = f"Write the JSON in {self.subject} with sorted keys (sort_keys=True in Python)."
        return [rewrite_fix(advice, self.role, _with_sorted_keys)]


class ReorderedLines(MessageDetector):
    """A *unit* is a line here, and a *passage* is a run of units that the log never splits."""

    cause = "reordered"
    unit = _LINE
    min_share = 0.5  # Of the missed text, which must be out of order.

    def lost_chars(self, pair: Pair) -> int:
        start = pair.texts[0].rfind("\n", 0, pair.start) + 1
        own, other = (list(self._units(text[start:]).values()) for text in pair.texts)
        lost = _out_of_order(own, other)
        return lost if lost >= max(pair.min_chars, self.min_share * sum(map(len, own))) else 0

    def fixes(self, replay: LogReplay) -> list[Fix]:
        self._find_runs(_distinct_texts(replay, self.role))
        self._movable = _ever_swapped(
            [key for key in self._passages(text).values() if len(key) >= _MIN_PASSAGE_CHARS]
            for text in _distinct_texts(replay, self.role)
        )
        advice = f"Put the passages of {self.subject} in a fixed order: by their text, or an id."
        return [rewrite_fix(advice, self.role, lru_cache(256)(self._sorted))]

    def _units(self, text: str) -> dict[tuple[int, int], str]:
        """Each unit's text without its numbering, by its span with it."""
        units = {}
        for found in self.unit.finditer(text):
            numbering = _NUMBERING.match(found[0])
            units[found.span()] = (found[0][numbering.end() :] if numbering else "") or found[0]
        return units

    def _find_runs(self, texts: Iterable[str]) -> None:
        # What follows each unit, what precedes it, and how it is numbered: None if that varies.
        # They are hashes, so that no text is held.
        self._next: dict[int, int | None] = {}
        self._previous: dict[int, int | None] = {}
        self._spelling: dict[int, int | None] = {}
        for text in texts:
            units = self._units(text)
            for (start, stop), unit in units.items():
                _set_if_unanimous(self._spelling, hash(unit), hash(text[start:stop]))
            for before, after in pairwise([0, *map(hash, units.values()), 0]):
                _set_if_unanimous(self._next, before, after)
                _set_if_unanimous(self._previous, after, before)

    def _passages(self, text: str) -> dict[tuple[int, int], str]:
        spans: list[tuple[int, int]] = []
        last = None
        for (start, stop), unit in self._units(text).items():
            own = hash(unit)
            if last is not None and self._next.get(last) == own and self._previous[own] == last:
                start = spans.pop()[0]
            elif self._spelling.get(own) is None:  # Its number is a rank, and stays in place.
                start = stop - len(unit)
            spans.append((start, stop))
            last = own
        return {(start, stop): text[start:stop] for start, stop in spans}

    def _sorted(self, text: str) -> str:
        passages = {s: own for s, own in self._passages(text).items() if hash(own) in self._movable}
        parts, done = list[str](), 0
        for (start, stop), passage in zip(passages, sorted(passages.values()), strict=True):
            parts += text[done:start], passage
            done = stop
        return "".join(parts) + text[done:]


class ReorderedItems(ReorderedLines):
    unit = _ITEM


class ReorderedSentences(ReorderedLines):
    """Passages within one line. Unrelated texts share sentences too, hence the higher bar."""

    unit = _SENTENCE
    min_share = 0.8


class ReorderedMessages(MessageDetector):
    cause = "reordered"
    width = 1  # The messages that move together.
    advice = "Send the {role} messages that hold passages in a fixed order."

    def lost_chars(self, pair: Pair) -> int:
        own, other = (
            [text for place, text in self._units(entry).items() if place >= pair.index]
            for entry in (pair.entry, pair.earlier)
        )
        lost = _out_of_order(own, other)
        return lost if lost >= pair.min_chars else 0

    def fixes(self, replay: LogReplay) -> list[Fix]:
        movable = _ever_swapped(list(self._units(entry).values()) for entry in replay.log)

        def fixed(entry: Entry) -> Entry:
            units = {n: text for n, text in self._units(entry).items() if hash(text) in movable}
            messages, width = list(entry.messages), self.width
            for place, source in zip(units, sorted(units, key=units.__getitem__), strict=True):
                messages[place : place + width] = entry.messages[source : source + width]
            return entry.with_messages(messages)

        return [Fix(self.advice.format(role=self.role), partial(map, fixed))]

    def _units(self, entry: Entry) -> dict[int, str]:
        """Texts by message index, up to the first answer. Later turns cannot be reordered."""
        opening = takewhile(lambda message: message["role"] != "assistant", entry.messages)
        return {n: m["content"] for n, m in enumerate(opening) if m["role"] == self.role}


class ReorderedExamples(ReorderedMessages):
    width = 2
    advice = "Send the examples, each a question and its answer, in a fixed order."

    def _units(self, entry: Entry) -> dict[int, str]:
        return {
            place: f"{full_text(asked)}\n{full_text(answer)}"
            for place, (asked, answer) in enumerate(pairwise(entry.messages))
            if (asked["role"], answer["role"]) == ("user", "assistant")
            and "tool_calls" not in answer
        }


DETECTORS = (
    *(ReorderedKeys, ReorderedMessages, ReorderedExamples),
    *(ReorderedLines, ReorderedItems, ReorderedSentences),
)


def _distinct_texts(replay: LogReplay, role: str) -> Iterator[str]:
    seen: set[int] = set()
    for entry in replay.log:
        for message in entry.messages:
            if message["role"] == role and hash(message["content"]) not in seen:
                seen.add(hash(message["content"]))
                yield message["content"]


def _out_of_order(own: Sequence[str], other: Sequence[str]) -> int:
    """The length of the passages that both have, unless they have them in the same order."""
    both = {unit for unit in set(own) & set(other) if len(unit) >= _MIN_PASSAGE_CHARS}
    mine, theirs = ([*dict.fromkeys(u for u in units if u in both)] for units in (own, other))
    return 0 if mine == theirs else sum(len(unit) for unit in own if unit in both)


def _ever_swapped(lists: Iterable[Sequence[str]]) -> set[int]:
    """The hashes of the items that stand before some other in one list, and after it in another."""
    later: defaultdict[int, set[int]] = defaultdict(set)
    swapped: set[int] = set()
    for items in lists:
        hashes = list(dict.fromkeys(map(hash, items)))
        for place, item in enumerate(hashes):
            following = hashes[place + 1 : place + _MAX_DISTANCE]
            later[item].update(following)
            for other in following:
                if item in later.get(other, ()):
                    swapped |= {item, other}
    return swapped


def _set_if_unanimous(known: dict[int, int | None], key: int, value: int) -> None:
    if known.setdefault(key, value) != value:
        known[key] = None


@lru_cache(256)
def _with_sorted_keys(text: str) -> str:
    """Each JSON object in the text is written again, sorted but in the style that it had."""
    parts, done, searched = list[str](), 0, 0
    while found := _OBJECT_START.search(text, searched):
        try:
            value, searched = json.JSONDecoder().raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            searched = max(found.end(), getattr(error, "pos", len(text)))
            continue
        source, indent = text[found.start() : searched], found[0][1:-1].rpartition("\n")
        written = json.dumps(
            value,
            sort_keys=True,
            ensure_ascii=source.isascii(),
            indent=indent[2] if indent[1] else None,
            separators=None if '": ' in source else (",", ":"),
        )
        parts += text[done : found.start()], written
        done = searched
    return "".join(parts) + text[done:]
