"""Conversations whose earlier turns do not come back as they were."""

from collections.abc import Iterable, Iterator, Sequence

from reprise.insight.analysis.causes.base import (
    Detector,
    Example,
    Fix,
    chars_per_token,
    excerpts,
    full_text,
    rewrite_fix,
)
from reprise.insight.analysis.causes.invisible import canonical
from reprise.insight.replay.entries import Entry, Spool
from reprise.insight.replay.log import LogReplay
from reprise.text.chat.conversation import SYSTEM_ROLES, Message
from reprise.text.chat.renderer import ChatRenderer
from reprise.text.diff import common_prefix_len, common_suffix_len
from reprise.text.formats.reply import ReplyFormat

_KEY_CHARS = 20  # Characters at either end of a message, by which it is looked up.
_MIN_LOST_TOKENS = 8


class RewrittenHistory(Detector):
    """Follows each conversation from request to request."""

    cause = "history-rewritten"

    def __init__(self, renderer: ChatRenderer, max_model_len: int) -> None:
        super().__init__()
        self.whitespace = ReplyWhitespace()
        self._tokenizer = renderer.tokenizer
        reasoning = renderer.reasoning_format
        self._reasoning_tags = (
            [reasoning.closing, *ReplyFormat(reasoning).tags] if reasoning else []
        )
        self._max_model_len = max_model_len
        self._by_turns: dict[int, int] = {}  # Request numbers, by a hash of all their turns.
        self._by_ending: dict[int, int] = {}  # The same, by each of their `_lookup_keys`.
        self._previous: dict[int, int] = {}  # The request that each one continues.
        self._replies: dict[int, str] = {}  # The true reply, for each request that altered it.

    def examine(self, replay: LogReplay, number: int, entry: Entry) -> tuple[int | None, bool]:
        """Returns the request that this one continues, and whether it rewrote its turns."""
        scope, turns = (entry.tenant, entry.salt, entry.adapter), _turns(entry.messages)
        keys = [(message["role"], full_text(message)) for message in turns]
        answer = _last_answer(turns)
        previous, rewritten = self._by_turns.get(hash((scope, *keys[:answer]))), False
        missed = replay.prompt[number] - replay.seen[number]
        if answer and previous is None:
            previous = self._find_rewritten(replay.log, scope, turns[:answer])
            rewritten = previous is not None
        self._by_turns[hash((scope, *keys))] = number
        self._by_ending.update(dict.fromkeys(_lookup_keys(scope, turns), number))
        if not answer or previous is None:
            return None, False

        self._previous[number] = previous
        length = chars_per_token(entry)
        lost = round(missed - sum(len(text) for _, text in keys[answer + 1 :]) / length)
        has_reply = replay.stored[previous] > replay.prompt[previous]
        if lost >= _MIN_LOST_TOKENS and (rewritten or has_reply):
            earlier = replay.log[previous]
            place = len(entry.messages) - len(turns)
            if rewritten:
                before = [(m["role"], full_text(m)) for m in _turns(earlier.messages)]
                at = min(common_prefix_len(before, keys), len(before) - 1, len(keys) - 1)
                shown = excerpts(before[at][1], keys[at][1])
                self.record(Example(number, previous, shown, place + at), lost)
            else:
                self._check_reply(number, previous, earlier, turns[answer], place + answer, lost)
        return previous, rewritten

    def fixes(self, replay: LogReplay) -> list[Fix]:
        advice = (
            "Only append to a conversation: send earlier turns again exactly as they were first "
            "sent, and replies as they came. Trim only when the context is full, and much at once."
        )
        return [Fix(advice, self._apply)]

    def _find_rewritten(self, log: Spool, scope: object, turns: Sequence[Message]) -> int | None:
        """The request whose last turns these are, though perhaps changed."""
        asked, answered = _last_exchange(turns)
        for number in dict.fromkeys(map(self._by_ending.get, _lookup_keys(scope, turns))):
            if number is None:
                continue
            was_asked, was_answered = _last_exchange(_turns(log[number].messages))
            if answered and answered == was_answered and len(answered) >= _KEY_CHARS:
                if _similar(asked, was_asked):
                    return number
            elif _same_or_cut(asked, was_asked) and (
                not answered or _same_or_cut(answered, was_answered)
            ):
                return number
        return None

    def _check_reply(
        self, number: int, previous: int, earlier: Entry, echo: Message, index: int, lost: int
    ) -> None:
        """`echo` is the reply as it was sent back. A template may alter reasoning and calls."""
        text = echo["content"]
        plain = (
            reply
            for reply in earlier.replies
            if not any(map(self._tokenizer.decode(reply).__contains__, self._reasoning_tags))
        )
        given = [self._tokenizer.decode(reply, skip_special_tokens=True) for reply in plain]
        if echo.keys() - {"role", "content"} or any(reply.startswith(text) for reply in given):
            return
        if reply := next((r for r in given if _similar(r, text) and "think>" not in r.lower()), ""):
            example = Example(number, previous, excerpts(reply, text), index)
            if canonical(reply) == canonical(text):
                self.whitespace.replies[text] = reply
                self.whitespace.record(example, lost)
            else:
                self._replies[number] = reply
                self.record(example, lost)

    def _apply(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        done, changed = Spool(), set[int]()
        for number, entry in enumerate(entries):
            previous = self._previous.get(number)
            if previous is not None and (number in self.requests or previous in changed):
                turns = _turns(entry.messages)
                answer, *rest = turns[_last_answer(turns) :]
                answer = {**answer, "content": self._replies.get(number, answer["content"])}
                system = entry.messages[: len(entry.messages) - len(turns)]
                messages = [*system, *_turns(done[previous].messages), answer, *rest]
                new, old = (sum(map(len, map(full_text, m))) for m in (messages, entry.messages))
                added = (new - old) / chars_per_token(entry)
                if len(entry.tokens or ()) + added < self._max_model_len:
                    entry = entry.with_messages(messages)
                    changed.add(number)
            done.append(entry._replace(body={}, tokens=None))
            yield entry


class ReplyWhitespace(Detector):
    cause = "invisible-difference"

    def __init__(self) -> None:
        super().__init__()
        self.replies: dict[str, str] = {}  # The true replies, by the text that was sent back.

    def fixes(self, replay: LogReplay) -> list[Fix]:
        advice = "Send each reply back as it came, without stripping or normalizing it."
        return [rewrite_fix(advice, "assistant", lambda text: self.replies.get(text, text))]


def _turns(messages: Sequence[Message]) -> Sequence[Message]:
    """All but the system prompt, whose changes are other causes."""
    return messages[1:] if messages and messages[0]["role"] in SYSTEM_ROLES else messages


def _last_answer(turns: Sequence[Message]) -> int:
    places = (n for n in reversed(range(len(turns) - 1)) if turns[n]["role"] == "assistant")
    return next(places, 0)


def _last_exchange(turns: Sequence[Message]) -> tuple[str, str]:
    """The last message, and the answer before it if there is one."""
    answers = (full_text(turn) for turn in reversed(turns[:-1]) if turn["role"] == "assistant")
    return full_text(turns[-1]) if turns else "", next(answers, "")


def _lookup_keys(scope: object, turns: Sequence[Message]) -> list[int]:
    """Hashes by which to find a conversation whose turns have changed, the surest first."""
    asked, answered = _last_exchange(turns)
    start, end = asked.strip()[:_KEY_CHARS], asked.strip()[-_KEY_CHARS:]
    ways = (asked, answered), answered, asked, start, end
    return [hash((scope, kind, way)) for kind, way in enumerate(ways) if way]


def _same_or_cut(a: str, b: str) -> bool:
    """Whether one is the other, or the other with much added."""
    shorter, longer = sorted((a.strip(), b.strip()), key=len)
    cut = len(shorter) >= _KEY_CHARS and 2 * len(shorter) < len(longer) and _similar(a, b)
    return shorter == longer or cut or (len(shorter) >= _KEY_CHARS and shorter in longer)


def _similar(a: str, b: str) -> bool:
    shorter, longer = sorted((canonical(a), canonical(b)), key=len)
    kept = common_prefix_len(shorter, longer) + common_suffix_len(shorter, longer)
    return bool(shorter) and (2 * kept >= len(shorter) or shorter in longer)
