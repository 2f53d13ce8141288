"""Tool definitions that change from one request to the next."""

import json
from functools import partial

from reprise.insight.analysis.causes.base import (
    Detector,
    Example,
    Fix,
    Pair,
    excerpts,
)
from reprise.insight.analysis.causes.invisible import canonical
from reprise.insight.replay.entries import Entry
from reprise.insight.replay.log import LogReplay
from reprise.text.chat.conversation import SYSTEM_ROLES, Tool
from reprise.text.chat.normalize import normalize_tool


class ReorderedTools(Detector):
    cause = "reordered"

    def fixes(self, replay: LogReplay) -> list[Fix]:
        def fixed(entry: Entry) -> Entry:
            tools = list(_by_name(entry, sort=True).values())
            return entry.with_conversation(tools=tools) if tools else entry

        advice = "Sort the tools by name and their schemas by key, or serve with --sort-tools."
        return [Fix(advice, partial(map, fixed))]


class VaryingTools(Detector):
    """The fix gives each application's requests all its tools, each as it was first sent."""

    cause = "volatile-text"
    advice = (
        "Send the same tools, with the same descriptions, in every request under one system "
        "prompt. Narrow the choice with tool_choice, and put what varies in the last message."
    )

    def __init__(self) -> None:
        super().__init__()
        self.applications: set[int] = set()

    def fixes(self, replay: LogReplay) -> list[Fix]:
        unions: dict[int, dict[str, Tool]] = {key: {} for key in self.applications}
        for entry in replay.log:
            if (tools := unions.get(_application(entry))) is not None:
                tools |= {name: tool for name, tool in _by_name(entry).items() if name not in tools}

        def fixed(entry: Entry) -> Entry:
            tools = entry.conversation.tools and unions.get(_application(entry))
            return entry.with_conversation(tools=list(tools.values())) if tools else entry

        return [Fix(self.advice, partial(map, fixed))]


class ToolWhitespace(VaryingTools):
    cause = "invisible-difference"
    advice = "Send each tool's definition exactly as it was first sent, white space included."


class ToolDetectors:
    def __init__(self, server_sorts: bool) -> None:
        self.all = ReorderedTools(), VaryingTools(), ToolWhitespace()
        self._sort = server_sorts

    def examine(self, pair: Pair, missed: int) -> None:
        if not pair.entry.conversation.tools:
            return
        reordered, varying, whitespace = self.all
        own, other = (_by_name(entry, self._sort) for entry in (pair.entry, pair.earlier))
        texts = [json.dumps([*tools.values()], ensure_ascii=False) for tools in (other, own)]
        shared = [name for name in own if name in other]
        if texts[0] == texts[1] or 2 * len(shared) < min(len(own), len(other)) or not shared:
            return
        example = Example(*pair.numbers, excerpts(*texts), field="tools")
        if own == other or shared != [name for name in other if name in own]:
            reordered.record(example, missed)
        elif _application(pair.entry) == _application(pair.earlier):
            a, b = (canonical(text.replace("\\n", "").replace("\\r", "")) for text in texts)
            detector = whitespace if a == b else varying
            detector.applications.add(_application(pair.entry))
            detector.record(example, missed)


def _by_name(entry: Entry, sort: bool = False) -> dict[str, Tool]:
    tools = {t["function"]["name"]: normalize_tool(t, sort) for t in entry.conversation.tools}
    return dict(sorted(tools.items())) if sort else dict(tools)


def _application(entry: Entry) -> int:
    """Requests with the same system prompt are taken to come from one application."""
    return hash(tuple(m["content"] for m in entry.messages[:1] if m["role"] in SYSTEM_ROLES))
