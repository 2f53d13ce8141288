"""Trying each detector's fix on the whole log, and keeping those that gain."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from reprise.engine.input_processor import InputProcessor
from reprise.errors import InvalidValue
from reprise.insight.analysis.causes.base import (
    MIN_TOKENS,
    Detector,
    Example,
    Fix,
    Place,
    full_text,
)
from reprise.insight.analysis.detection import detect
from reprise.insight.locations import locate
from reprise.insight.replay.entries import Entry, rendered, tokenized, with_progress
from reprise.insight.replay.log import LogReplay
from reprise.text.diff import common_prefix_len

_MIN_GAIN = 0.005  # Of the log's prompt tokens.
_MAX_ROUNDS = 6
_MAX_TRIALS = 6  # In one round.
_NOISE = 3  # Tokens that a request may gain just by being worded anew.


@dataclass(frozen=True, kw_only=True)
class Finding:
    cause: str
    where: str
    lost_tokens: int
    hit_rate_if_fixed: float
    fix: str
    places: tuple[Place, ...] = ()
    also_fixed: tuple[str, ...] = ()  # Findings that hide this one. Its figures count their fixes.
    requests: int
    lines: tuple[int, int]  # Of an earlier request and one that missed.
    excerpts: tuple[str, str]
    numbers: tuple[int, int]  # The same two, as indexes into the log's entries.

    @property
    def name(self) -> str:
        return f"{self.cause} at {self.where}"


class _Trial(NamedTuple):
    detector: Detector
    fix: Fix
    replay: LogReplay  # With the fix applied.


class FixSearch:
    """One cause can hide another, so it goes in rounds, each on the log as fixed so far."""

    def __init__(self, original: LogReplay, processor: InputProcessor) -> None:
        self.findings: list[Finding] = []
        self.fixed = original  # With every finding's fix applied.
        self.original = original
        self._processor = processor
        self._min_gain = max(MIN_TOKENS, _MIN_GAIN * sum(original.prompt))

    def run(self) -> None:
        current = self.original
        # Fixes that gain nothing alone. They stay applied, in case they uncover one that does.
        unproven: list[_Trial] = []
        for _ in range(_MAX_ROUNDS):
            trials = sorted(self._trials(current), key=lambda trial: trial.replay.computed)
            tried = {trial.fix.advice for trial in unproven}
            if trials and self._gains(trials[0].replay, self.fixed):
                chosen, current = self._combine(trials[: 1 if unproven else None])
                self._add_findings(chosen, unproven)
                self.fixed, unproven = current, []
            elif untried := [trial for trial in trials if trial.fix.advice not in tried]:
                unproven.append(untried[0])
                current = untried[0].replay
            else:
                break
        self.findings.sort(key=lambda finding: -finding.lost_tokens)

    def _trials(self, replay: LogReplay) -> Iterator[_Trial]:
        """The best fix of each detector that has found enough."""
        entries = with_progress(replay.log, "Comparing")
        max_model_len = max(self._processor.max_model_len, max(self.original.prompt) + 1)
        detectors = detect(replay, entries, self._processor.renderer, max_model_len)
        for detector in sorted(detectors, key=lambda detector: -detector.tokens)[:_MAX_TRIALS]:
            if detector.tokens >= self._min_gain:
                trials = (
                    _Trial(detector, fix, self._apply(fix, replay, f"Fixing {detector.cause}"))
                    for fix in detector.fixes(replay)
                )
                yield min(trials, key=lambda trial: trial.replay.computed)

    def _gains(self, after: LogReplay, before: LogReplay) -> bool:
        gain = before.computed - after.computed
        return gain >= self._min_gain and after.hit_rate > before.hit_rate

    def _combine(self, trials: list[_Trial]) -> tuple[list[_Trial], LogReplay]:
        """The best trial and those that add to it. Others may explain the same misses again."""
        chosen, replay, explained = trials[:1], trials[0].replay, trials[0].detector.requests
        for trial in trials[1:]:
            own = trial.detector.requests
            if 10 * len(own & explained) < len(own) and self._gains(trial.replay, self.fixed):
                both = self._apply(trial.fix, replay, "Fixing all")
                if self._gains(both, replay):
                    chosen.append(trial)
                    replay, explained = both, explained | own
        return chosen, replay

    def _add_findings(self, chosen: list[_Trial], unproven: list[_Trial]) -> None:
        earlier = [finding.name for finding in self.findings]
        for trial in chosen:
            group = [self._finding(part, trial.replay) for part in (*unproven, trial)]
            for finding in group:
                hiding = earlier + [other.name for other in group if other is not finding]
                self.findings.append(replace(finding, also_fixed=tuple(dict.fromkeys(hiding))))

    def _finding(self, trial: _Trial, outcome: LogReplay) -> Finding:
        example, log = trial.detector.example, self.original.log
        assert example
        return Finding(
            cause=trial.detector.cause,
            where=example.field or _field_of(example, log[example.number]),
            lost_tokens=self.fixed.computed - outcome.computed,
            hit_rate_if_fixed=outcome.hit_rate,
            fix=trial.fix.advice,
            places=trial.fix.places,
            requests=int((self.fixed.missed - outcome.missed > _NOISE).sum()),
            lines=(log[example.earlier].line, log[example.number].line),
            excerpts=example.excerpts,
            numbers=(example.earlier, example.number),
        )

    def _apply(self, fix: Fix, replay: LogReplay, name: str) -> LogReplay:
        def render(number: int, entry: Entry) -> Entry:
            with suppress(InvalidValue):
                return rendered(entry, self._processor)
            return replay.log[number]  # The template refuses it as fixed, so it stays as it was.

        fixed = fix.apply(with_progress(replay.log, name))
        entries = (render(number, entry) for number, entry in enumerate(fixed))
        return LogReplay(tokenized(entries, self._processor.tokenizer), fix.cache or replay.cache)


def _field_of(example: Example, entry: Entry) -> str:
    """The field of the logged body in which the example's excerpts differ."""
    texts = [f"{full_text(message)}\0\0" for message in entry.messages]
    index = min(example.message, len(texts) - 1)
    differing = example.excerpts[1][common_prefix_len(*example.excerpts) :].rstrip("…")
    offset = sum(map(len, texts[:index])) + (max(0, texts[index].find(differing)) if texts else 0)
    return locate({**entry.body, "tools": None}, "".join(texts), offset)[0]
