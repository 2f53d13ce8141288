"""Comparing each request that missed with the earlier ones that it resembles."""

from collections import Counter
from collections.abc import Iterable

from reprise.insight.causes.blameless import Evicted, Salted
from reprise.insight.causes.invisible import Invisible
from reprise.insight.causes.reordered import (
    ShuffledKeys,
    ShuffledLines,
    ShuffledMessages,
    ShuffledSentences,
)
from reprise.insight.causes.rewritten import Rewritten
from reprise.insight.causes.suspect import LEAST_TOKENS, Pair, PairSuspect, Suspect
from reprise.insight.causes.tools import ToolSuspects
from reprise.insight.causes.volatile import Volatile, opening
from reprise.insight.log import Entry
from reprise.insight.playback import NOBODY, Playback
from reprise.text.dialect import Dialect

# The first that explains a pair has it.
_KINDS = Invisible, ShuffledKeys, ShuffledMessages, ShuffledLines, ShuffledSentences, Volatile


def suspects(
    playback: Playback, entries: Iterable[Entry], dialect: Dialect, context: int
) -> list[Suspect]:
    """`entries` are those of the playback's log."""
    rewritten, salted, evicted = Rewritten(dialect.tokenizer, context), Salted(), Evicted()
    tools = ToolSuspects(dialect.sort_tools)
    by_role: dict[str, list[PairSuspect]] = {}
    misses: Counter[tuple[int, int]] = Counter()
    for number, entry in enumerate(entries):
        missed = playback.prompt[number] - playback.reach[number]
        salted.examine(number, entry, missed)
        evicted.examine(playback, number)
        previous, is_rewritten = rewritten.follow(playback, number, entry)
        neighbour, sources = playback.neighbour[number], playback.sources.get(number, ())
        if missed < LEAST_TOKENS or not entry.reads or not (sources or neighbour != NOBODY):
            continue

        others = dict.fromkeys((previous, *sources, neighbour) if sources else (neighbour,))
        pairs = [
            Pair(number, entry, other, playback.log[other])
            for other in others
            if other is not None and other != NOBODY
        ]
        index = max(pair.index for pair in pairs)
        misses[index, opening(entry, index)] += 1
        for pair in pairs if sources else ():
            tools.examine(pair, missed)
        # A difference ahead of that message has cost nothing, since another request matched there.
        for pair in (pair for pair in pairs if pair.index == index):
            if (role := pair.role) is None or (is_rewritten and index):
                continue
            if role not in by_role:
                by_role[role] = [kind(role) for kind in _KINDS]
            if any(suspect.examine(pair) for suspect in by_role[role][: None if sources else 1]):
                break

    in_text = [suspect for group in by_role.values() for suspect in group]
    for suspect in in_text:
        if isinstance(suspect, Volatile):
            suspect.settle(misses)
    return [*in_text, *tools.all, rewritten, rewritten.respaced, salted, evicted]
