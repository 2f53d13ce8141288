"""Conversations whose earlier turns do not come back as they were."""

from collections.abc import Iterable, Iterator, Sequence

from reprise.insight.analysis.causes.base import (
    SYSTEM_ROLES,
    Clue,
    Fix,
    Suspect,
    excerpts,
    said,
    token_length,
)
from reprise.insight.analysis.causes.invisible import look
from reprise.insight.replay.entries import Entry, Spool
from reprise.insight.replay.log import LogReplay
from reprise.text.chat.conversation import Message
from reprise.text.diff import common_prefix_len, common_suffix_len
from reprise.text.tokenizer import Tokenizer

_HANDLE = 20  # Characters at either end of a message, by which it is looked up.
_LEAST_TOKENS = 8


class Rewritten(Suspect):
    """Follows each conversation from request to request."""

    cause = "history-rewritten"

    def __init__(self, tokenizer: Tokenizer, context: int) -> None:
        super().__init__()
        self.respaced = RespacedReply()
        self._tokenizer = tokenizer
        self._context = context
        self._wholes: dict[int, int] = {}  # Requests, by all their turns.
        self._endings: dict[int, int] = {}  # Requests, by how they end.
        self._previous: dict[int, int] = {}
        self._replies: dict[int, str] = {}  # As they were given, where they came back otherwise.

    def follow(self, replay: LogReplay, number: int, entry: Entry) -> tuple[int | None, bool]:
        """The request that this one goes on from, and whether its turns were rewritten."""
        scope, turns = (entry.tenant, entry.salt), _turns(entry.messages)
        keys = [(message["role"], said(message)) for message in turns]
        answer = _last_answer(turns)
        previous, rewritten = self._wholes.get(hash((scope, *keys[:answer]))), False
        missed = replay.prompt[number] - replay.reach[number]
        if answer and previous is None:
            previous = self._find(replay.log, scope, turns[:answer])
            rewritten = previous is not None
        self._wholes[hash((scope, *keys))] = number
        self._endings.update(dict.fromkeys(_handles(scope, turns), number))
        if not answer or previous is None:
            return None, False

        self._previous[number] = previous
        length = token_length(entry)
        lost = round(missed - sum(len(text) for _, text in keys[answer + 1 :]) / length)
        if lost >= _LEAST_TOKENS and (
            rewritten or replay.length[previous] > replay.prompt[previous]
        ):
            earlier = replay.log[previous]
            place = len(entry.messages) - len(turns)
            if rewritten:
                before = [(m["role"], said(m)) for m in _turns(earlier.messages)]
                at = min(common_prefix_len(before, keys), len(before) - 1, len(keys) - 1)
                self.note(
                    Clue(number, previous, excerpts(before[at][1], keys[at][1]), place + at), lost
                )
            else:
                self._check_reply(number, previous, earlier, turns[answer], place + answer, lost)
        return previous, rewritten

    def fixes(self, replay: LogReplay) -> list[Fix]:
        advice = (
            "Only append to a conversation: send earlier turns again exactly as they were first "
            "sent, and replies as they came. Trim only when the context is full, and much at once."
        )
        return [Fix(advice, self._mend)]

    def _find(self, log: Spool, scope: object, turns: Sequence[Message]) -> int | None:
        """The request whose last turns these are, though perhaps changed."""
        asked, answered = _ending(turns)
        for number in dict.fromkeys(map(self._endings.get, _handles(scope, turns))):
            if number is None:
                continue
            was_asked, was_answered = _ending(_turns(log[number].messages))
            if answered and answered == was_answered and len(answered) >= _HANDLE:
                if _alike(asked, was_asked):
                    return number
            elif _within(asked, was_asked) and (not answered or _within(answered, was_answered)):
                return number
        return None

    def _check_reply(
        self, number: int, previous: int, earlier: Entry, echo: Message, index: int, lost: int
    ) -> None:
        """Replies with reasoning or calls are for the template to spell, and are left alone."""
        given = [
            self._tokenizer.decode(reply, skip_special_tokens=True) for reply in earlier.replies
        ]
        if echo.keys() - {"role", "content"} or any(r.startswith(echo["content"]) for r in given):
            return
        reply = next(
            (r for r in given if _alike(r, echo["content"]) and "think>" not in r.lower()), None
        )
        if reply is not None:
            clue = Clue(number, previous, excerpts(reply, echo["content"]), index)
            if look(reply) == look(echo["content"]):
                self.respaced.replies[echo["content"]] = reply
                self.respaced.note(clue, lost)
            else:
                self._replies[number] = reply
                self.note(clue, lost)

    def _mend(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        done, changed = Spool(), set[int]()
        for number, entry in enumerate(entries):
            previous = self._previous.get(number)
            if previous is not None and (number in self.requests or previous in changed):
                turns = _turns(entry.messages)
                answer, *rest = turns[_last_answer(turns) :]
                answer = {**answer, "content": self._replies.get(number, answer["content"])}
                system = entry.messages[: len(entry.messages) - len(turns)]
                messages = [*system, *_turns(done[previous].messages), answer, *rest]
                added = sum(map(len, map(said, messages))) - sum(
                    map(len, map(said, entry.messages))
                )
                if len(entry.tokens or ()) + added / token_length(entry) < self._context:
                    entry = entry.with_messages(messages)
                    changed.add(number)
            done.append(entry._replace(body={}, tokens=None))
            yield entry


class RespacedReply(Suspect):
    cause = "invisible-difference"

    def __init__(self) -> None:
        super().__init__()
        self.replies: dict[str, str] = {}  # As they were given, by how they came back.

    def fixes(self, replay: LogReplay) -> list[Fix]:
        def restored(message: Message) -> Message:
            reply = message["role"] == "assistant" and self.replies.get(message["content"])
            return {**message, "content": reply} if reply else message

        def mend(entries: Iterable[Entry]) -> Iterable[Entry]:
            return (entry.with_messages(list(map(restored, entry.messages))) for entry in entries)

        return [Fix("Send each reply back as it came, without stripping or normalizing it.", mend)]


def _turns(messages: Sequence[Message]) -> Sequence[Message]:
    """All but the system prompt, whose changes are other causes."""
    return messages[1:] if messages and messages[0]["role"] in SYSTEM_ROLES else messages


def _last_answer(turns: Sequence[Message]) -> int:
    places = (n for n in reversed(range(len(turns) - 1)) if turns[n]["role"] == "assistant")
    return next(places, 0)


def _ending(turns: Sequence[Message]) -> tuple[str, str]:
    """The last message, and the answer before it if there is one."""
    answers = (said(turn) for turn in reversed(turns[:-1]) if turn["role"] == "assistant")
    return said(turns[-1]) if turns else "", next(answers, "")


def _handles(scope: object, turns: Sequence[Message]) -> list[int]:
    """The surest first."""
    asked, answered = _ending(turns)
    ways = [(asked, answered), answered, asked, asked.strip()[:_HANDLE], asked.strip()[-_HANDLE:]]
    return [hash((scope, kind, way)) for kind, way in enumerate(ways) if way]


def _within(a: str, b: str) -> bool:
    """Whether one is the other, or the other with much added."""
    shorter, longer = sorted((a.strip(), b.strip()), key=len)
    cut = len(shorter) >= _HANDLE and 2 * len(shorter) < len(longer) and _alike(a, b)
    return shorter == longer or cut or (len(shorter) >= _HANDLE and shorter in longer)


def _alike(a: str, b: str) -> bool:
    shorter, longer = sorted((look(a), look(b)), key=len)
    kept = common_prefix_len(shorter, longer) + common_suffix_len(shorter, longer)
    return bool(shorter) and (2 * kept >= len(shorter) or shorter in longer)
