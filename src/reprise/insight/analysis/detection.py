"""Comparing each request that missed with the earlier ones that it resembles."""

import random
from collections import Counter
from collections.abc import Iterable

from reprise.insight.analysis.causes.base import LEAST_TOKENS, Pair, PairSuspect, Suspect
from reprise.insight.analysis.causes.invisible import Invisible
from reprise.insight.analysis.causes.reordered import (
    ShuffledExamples,
    ShuffledItems,
    ShuffledKeys,
    ShuffledLines,
    ShuffledMessages,
    ShuffledSentences,
)
from reprise.insight.analysis.causes.rewritten import Rewritten
from reprise.insight.analysis.causes.settings import Evicted, Salted
from reprise.insight.analysis.causes.tools import ToolSuspects
from reprise.insight.analysis.causes.volatile import Volatile, opening
from reprise.insight.replay.entries import Entry
from reprise.insight.replay.log import NO_REQUEST, LogReplay
from reprise.text.chat.renderer import ChatRenderer

# The first that explains a pair has it.
_KINDS = (
    *(Invisible, ShuffledKeys, ShuffledMessages, ShuffledExamples),
    *(ShuffledLines, ShuffledItems, ShuffledSentences, Volatile),
)
# Comparing is slow, and a cause that matters shows in a sample. Its fix is tried on the whole log.
_SAMPLE = 1500


def suspects(
    replay: LogReplay, entries: Iterable[Entry], renderer: ChatRenderer, context: int
) -> list[Suspect]:
    """`entries` are those of the replay's log."""
    rewritten, salted, evicted = Rewritten(renderer.tokenizer, context), Salted(), Evicted()
    tools = ToolSuspects(renderer.sort_tools)
    by_role: dict[str, list[PairSuspect]] = {}
    misses: Counter[tuple[int, int]] = Counter()
    weights = _sample(replay)
    for number, entry in enumerate(entries):
        missed = replay.prompt[number] - replay.reach[number]
        salted.examine(number, entry, missed)
        evicted.examine(replay, number)
        previous, is_rewritten = rewritten.follow(replay, number, entry)
        if number not in weights or not entry.reads:
            continue

        neighbour, sources = replay.neighbour[number], replay.sources.get(number, ())
        others = dict.fromkeys((previous, *sources, neighbour) if sources else (neighbour,))
        pairs = [
            Pair(number, entry, other, replay.log[other], weights[number])
            for other in others
            if other is not None and other != NO_REQUEST
        ]
        index = max(pair.index for pair in pairs)
        misses[index, opening(entry, index)] += 1
        for pair in pairs if sources else ():
            tools.examine(pair, round(missed * pair.weight))
        # A difference ahead of that message has cost nothing, since another request matched there.
        for pair in (pair for pair in pairs if pair.index == index):
            if (role := pair.role) is None or (is_rewritten and index):
                continue
            if role not in by_role:
                by_role[role] = [kind(role) for kind in _KINDS]
            if any(suspect.examine(pair) for suspect in by_role[role][: None if sources else 1]):
                break

    in_text = [suspect for group in by_role.values() for suspect in group]
    for *rivals, volatile in by_role.values():
        assert isinstance(volatile, Volatile)
        shuffled = sum(len(rival.requests) for rival in rivals if rival.cause == "reordered")
        volatile.settle(replay.log, misses, shuffled)
    return [*in_text, *tools.all, rewritten, rewritten.respaced, salted, evicted]


def _sample(replay: LogReplay) -> dict[int, float]:
    """Requests to compare, drawn by their missed tokens, and how many each stands for."""
    missed = {
        number: prompt - reach
        for number, (prompt, reach) in enumerate(zip(replay.prompt, replay.reach, strict=True))
        if prompt - reach >= LEAST_TOKENS
        and (number in replay.sources or replay.neighbour[number] != NO_REQUEST)
    }
    step, draw = sum(missed.values()) / _SAMPLE if len(missed) > _SAMPLE else 0, random.Random(0)
    return {n: max(1, step / own) for n, own in missed.items() if own >= step * draw.random()}
