"""Tool definitions that change from one request to the next."""

import json
from collections.abc import Iterable, Iterator

from reprise.insight.analysis.causes.base import SYSTEM_ROLES, Clue, Fix, Pair, Suspect, excerpts
from reprise.insight.analysis.causes.invisible import look
from reprise.insight.replay.entries import Entry
from reprise.insight.replay.log import LogReplay
from reprise.text.chat.conversation import Tool
from reprise.text.chat.normalize import normalize_tool


class ShuffledTools(Suspect):
    cause = "reordered"

    def fixes(self, replay: LogReplay) -> list[Fix]:
        def mend(entries: Iterable[Entry]) -> Iterator[Entry]:
            for entry in entries:
                tools = [tool for _, tool in sorted(_by_name(entry, sort=True).items())]
                yield entry.changed(tools=tools) if tools else entry

        advice = "Sort the tools by name and their schemas by key, or serve with --sort-tools."
        return [Fix(advice, mend)]


class VaryingTools(Suspect):
    cause = "volatile-text"
    advice = (
        "Send the same tools, with the same descriptions, in every request under one system "
        "prompt. Narrow the choice with tool_choice, and put what varies in the last message."
    )

    def __init__(self) -> None:
        super().__init__()
        self.applications: set[int] = set()

    def fixes(self, replay: LogReplay) -> list[Fix]:
        united: dict[int, dict[str, Tool]] = {key: {} for key in self.applications}
        for entry in replay.log:
            if (tools := united.get(_application(entry))) is not None:
                tools |= {name: tool for name, tool in _by_name(entry).items() if name not in tools}

        def mend(entries: Iterable[Entry]) -> Iterator[Entry]:
            for entry in entries:
                tools = entry.conversation.tools and united.get(_application(entry))
                yield entry.changed(tools=list(tools.values())) if tools else entry

        return [Fix(self.advice, mend)]


class RespacedTools(VaryingTools):
    cause = "invisible-difference"
    advice = "Send each tool's definition exactly as it was first sent, white space included."


class ToolSuspects:
    def __init__(self, sorted_anyway: bool) -> None:
        self.all = ShuffledTools(), VaryingTools(), RespacedTools()
        self._sort = sorted_anyway

    def examine(self, pair: Pair, missed: int) -> None:
        if not pair.entry.conversation.tools:
            return
        shuffled, varying, respaced = self.all
        own, other = (_by_name(entry, self._sort) for entry in (pair.entry, pair.earlier))
        spelled = [json.dumps([*tools.values()], ensure_ascii=False) for tools in (other, own)]
        shared = [name for name in own if name in other]
        if spelled[0] == spelled[1] or 2 * len(shared) < min(len(own), len(other)) or not shared:
            return
        clue = Clue(pair.number, pair.other, excerpts(*spelled), field="tools")
        if own == other or shared != [name for name in other if name in own]:
            shuffled.note(clue, missed)
        elif _application(pair.entry) == _application(pair.earlier):
            alike = len({look(text.replace("\\n", "").replace("\\r", "")) for text in spelled}) == 1
            suspect = respaced if alike else varying
            suspect.applications.add(_application(pair.entry))
            suspect.note(clue, missed)


def _by_name(entry: Entry, sort: bool = False) -> dict[str, Tool]:
    tools = {
        tool["function"]["name"]: normalize_tool(tool, sort) for tool in entry.conversation.tools
    }
    return dict(sorted(tools.items())) if sort else dict(tools)


def _application(entry: Entry) -> int:
    return hash(tuple(m["content"] for m in entry.messages[:1] if m["role"] in SYSTEM_ROLES))
