"""Trying each suspect's fix on the whole log, and keeping those that pay."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from reprise.engine.input_processor import InputProcessor
from reprise.errors import InvalidValue
from reprise.insight.analysis.causes.base import LEAST_TOKENS, Clue, Fix, Suspect, said
from reprise.insight.analysis.detection import suspects
from reprise.insight.locations import locate
from reprise.insight.replay.entries import PROMPT_ROLE, Entry, tokenized
from reprise.insight.replay.log import CacheSettings, LogReplay
from reprise.text.diff import common_prefix_len

LEAST_SHARE = 0.005  # Of the log's prompt tokens.
_STAGES = 6
_TRIALS = 6  # In one stage.
_NOISE = 3  # Tokens that a request may gain just by being worded anew.

# Wraps a pass over so many entries, which has a name.
Progress = Callable[[Iterable[Entry], str, int], Iterable[Entry]]


@dataclass(frozen=True, kw_only=True)
class Finding:
    cause: str
    where: str
    lost_tokens: int
    hit_rate_if_fixed: float
    fix: str
    also_fixed: tuple[str, ...]  # The findings that hide this one. Its figures count their fixes.
    requests: int
    lines: tuple[int, int]  # Of an earlier request and one that missed.
    excerpts: tuple[str, str]
    numbers: tuple[int, int]  # Their places among the requests.

    @property
    def name(self) -> str:
        return f"{self.cause} at {self.where}"


class _Trial(NamedTuple):
    suspect: Suspect
    fix: Fix
    replay: LogReplay


class FixSearch:
    """One cause can hide another, so it goes in stages, each on the log as mended so far."""

    def __init__(self, original: LogReplay, processor: InputProcessor, progress: Progress) -> None:
        self.findings: list[Finding] = []
        self.mended = original  # By every finding's fix.
        self._original = original
        self._processor = processor
        self._progress = progress
        self._least = max(LEAST_TOKENS, LEAST_SHARE * sum(original.prompt))

    def run(self) -> None:
        current = self._original
        unproven: list[_Trial] = []  # Made already, though they have gained nothing yet.
        for _ in range(_STAGES):
            trials = sorted(self._trials(current), key=lambda trial: trial.replay.computed)
            if not trials:
                break
            if self._pays(trials[0].replay, self.mended):
                chosen, current = self._together(trials[: 1 if unproven else None])
                self._report(chosen, unproven)
                self.mended = current
                unproven = []
            elif trials := [
                t for t in trials if t.fix.advice not in [u.fix.advice for u in unproven]
            ]:
                unproven.append(trials[0])
                current = trials[0].replay
            else:
                break
        self.findings.sort(key=lambda finding: -finding.lost_tokens)

    def _trials(self, replay: LogReplay) -> Iterator[_Trial]:
        entries = self._progress(replay.log, "Comparing", len(replay.log))
        context = max(self._processor.max_model_len, max(self._original.prompt) + 1)
        found = suspects(replay, entries, self._processor.renderer, context)
        for suspect in sorted(found, key=lambda suspect: -suspect.tokens)[:_TRIALS]:
            if suspect.tokens >= self._least:
                tried = (
                    _Trial(suspect, fix, self._played(replay, fix, f"Mending {suspect.cause}"))
                    for fix in suspect.fixes(replay)
                )
                yield min(tried, key=lambda trial: trial.replay.computed)

    def _pays(self, replay: LogReplay, before: LogReplay) -> bool:
        gain = before.computed - replay.computed
        return gain >= self._least and replay.hit_rate > before.hit_rate

    def _together(self, trials: list[_Trial]) -> tuple[list[_Trial], LogReplay]:
        """The best and those that add to it. Others may be its misses under another name."""
        chosen, replay, explained = trials[:1], trials[0].replay, trials[0].suspect.requests
        for trial in trials[1:]:
            own = trial.suspect.requests
            if 10 * len(own & explained) < len(own) and self._pays(trial.replay, self.mended):
                both = self._played(replay, trial.fix, "Mending all")
                if self._pays(both, replay):
                    chosen.append(trial)
                    replay, explained = both, explained | own
        return chosen, replay

    def _report(self, chosen: list[_Trial], unproven: list[_Trial]) -> None:
        earlier = [finding.name for finding in self.findings]
        for trial in chosen:
            group = [self._finding(part, trial.replay) for part in (*unproven, trial)]
            for finding in group:
                others = [other.name for other in group if other is not finding]
                self.findings.append(
                    replace(finding, also_fixed=tuple(dict.fromkeys(earlier + others)))
                )

    def _finding(self, trial: _Trial, outcome: LogReplay) -> Finding:
        suspect, clue, log = trial.suspect, trial.suspect.clue, self._original.log
        assert clue
        return Finding(
            cause=suspect.cause,
            where=clue.field or self._where(clue),
            lost_tokens=self.mended.computed - outcome.computed,
            hit_rate_if_fixed=outcome.hit_rate,
            fix=trial.fix.advice,
            also_fixed=(),
            requests=int((self.mended.missed - outcome.missed > _NOISE).sum()),
            lines=(log[clue.other].line, log[clue.number].line),
            excerpts=clue.excerpts,
            numbers=(clue.other, clue.number),
        )

    def _where(self, clue: Clue) -> str:
        entry = self._original.log[clue.number]
        texts = [f"{said(message)}\0\0" for message in entry.messages]
        index = min(clue.message, len(texts) - 1)
        offset = sum(map(len, texts[:index]))
        if texts:
            offset += max(
                0,
                texts[index].find(
                    clue.excerpts[1][common_prefix_len(*clue.excerpts) :].rstrip("…")
                ),
            )
        return locate({**entry.body, "tools": None}, "".join(texts), offset).where

    def _played(self, replay: LogReplay, fix: Fix, name: str) -> LogReplay:
        entries = fix.mend(self._progress(replay.log, name, len(replay.log)))
        return play(self._rendered(entries, replay), fix.cache or replay.cache, self._processor)

    def _rendered(self, entries: Iterable[Entry], unmended: LogReplay) -> Iterator[Entry]:
        for number, entry in enumerate(entries):
            try:
                yield rendered(entry, self._processor)
            except InvalidValue:  # The template refuses it as mended.
                yield unmended.log[number]


def rendered(entry: Entry, processor: InputProcessor) -> Entry:
    if entry.tokens is not None:
        return entry
    if entry.messages and entry.messages[0]["role"] == PROMPT_ROLE:
        return entry._replace(text=entry.messages[0]["content"])
    messages = [message for message in entry.messages if not message.get("emptied")]
    return entry._replace(text=processor.render(replace(entry.conversation, messages=messages))[0])


def play(entries: Iterable[Entry], cache: CacheSettings, processor: InputProcessor) -> LogReplay:
    """The entries must be rendered."""
    replay = LogReplay(cache)
    for entry in tokenized(entries, processor.tokenizer):
        replay.play(entry)
    replay.finish()
    return replay
