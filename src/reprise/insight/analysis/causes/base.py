"""What all causes have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from reprise.insight.replay.entries import PROMPT_ROLE, Entry
from reprise.insight.replay.log import CacheSettings, LogReplay
from reprise.text.chat.conversation import Message
from reprise.text.diff import common_prefix_len

# Less repeated text than this is a stock phrase, and not worth moving anything for.
LEAST_TOKENS = 32
SYSTEM_ROLES = ("system", "developer")
_BEFORE, _AFTER = 40, 60


class Clue(NamedTuple):
    """Where one request differs from an earlier one."""

    number: int
    other: int
    excerpts: tuple[str, str]  # The earlier one's first.
    message: int = 0
    field: str | None = None  # Unless it is in a message.


class Fix(NamedTuple):
    advice: str
    # Is given a log's entries in order, and gives them back mended.
    mend: Callable[[Iterable[Entry]], Iterable[Entry]] = iter
    cache: CacheSettings | None = None


class Suspect(ABC):
    cause: ClassVar[str]

    def __init__(self) -> None:
        self.tokens = 0  # A rough count of what is lost. Only a replay gives the true one.
        self.requests: set[int] = set()
        self.clue: Clue | None = None

    def note(self, clue: Clue, tokens: int) -> None:
        self.clue = self.clue or clue
        if clue.number not in self.requests:
            self.requests.add(clue.number)
            self.tokens += tokens

    @abstractmethod
    def fixes(self, replay: LogReplay) -> list[Fix]:
        """Alternatives, of which the best is reported."""


@dataclass
class Pair:
    """A request, and an earlier one that has some of the tokens that it missed."""

    number: int
    entry: Entry
    other: int
    earlier: Entry
    weight: float  # How many such requests it stands for.

    def __post_init__(self) -> None:
        self.index = common_prefix_len(self.entry.messages, self.earlier.messages)

    @property
    def role(self) -> str | None:
        """Of the first message that differs, if both have it in that role."""
        own, other = (e.messages[self.index : self.index + 1] for e in (self.entry, self.earlier))
        return own[0]["role"] if own and other and own[0]["role"] == other[0]["role"] else None

    @cached_property
    def texts(self) -> tuple[str, str]:
        own, other = (e.messages[self.index]["content"] for e in (self.entry, self.earlier))
        return own, other

    @cached_property
    def start(self) -> int:
        return common_prefix_len(*self.texts)

    @cached_property
    def token_length(self) -> float:
        return token_length(self.entry)

    @property
    def least(self) -> float:
        return LEAST_TOKENS * self.token_length

    def tokens(self, characters: int) -> int:
        return round(self.weight * characters / self.token_length)

    def behind(self, past_answers: bool = True) -> int:
        """The characters that agree in the messages that follow."""
        agreed, rest = 0, slice(self.index + 1, None)
        for own, other in zip(self.entry.messages[rest], self.earlier.messages[rest], strict=False):
            if own["role"] != other["role"] or (own["role"] == "assistant" and not past_answers):
                break
            if own != other:
                return agreed + common_prefix_len(said(own), said(other))
            agreed += len(said(own))
        return agreed

    def gained(self, rewrite: Callable[[str], str]) -> int:
        """How many more characters would agree if both texts were rewritten."""
        own, other = map(rewrite, self.texts)
        missed = len(own) - common_prefix_len(own, other)
        return len(self.texts[0]) - self.start - missed + (self.behind() if own == other else 0)

    def clue(self) -> Clue:
        return Clue(self.number, self.other, excerpts(*reversed(self.texts)), self.index)


class PairSuspect(Suspect):
    """One that lies in the text of the messages of one role."""

    def __init__(self, role: str) -> None:
        super().__init__()
        self.role = role

    @abstractmethod
    def lost(self, pair: Pair) -> int:
        """The characters that the pair would share but for this cause. It learns from the pair."""

    def examine(self, pair: Pair) -> bool:
        if lost := self.lost(pair):
            self.note(pair.clue(), pair.tokens(lost))
        return bool(lost)

    def rewriting(self, advice: str, rewrite: Callable[[str], str]) -> Fix:
        def mended(message: Message) -> Message:
            if message["role"] != self.role:
                return message
            return {**message, "content": rewrite(message["content"])}

        def mend(entries: Iterable[Entry]) -> Iterable[Entry]:
            return (entry.with_messages(list(map(mended, entry.messages))) for entry in entries)

        return Fix(advice, mend)

    @property
    def subject(self) -> str:
        return "the prompt" if self.role == PROMPT_ROLE else f"the {self.role} message"


def said(message: Message) -> str:
    """A message's text, with its calls' arguments."""
    text: str = message["content"]
    for call in message.get("tool_calls", ()):
        text += f"\n{call.get('function', call).get('arguments')}"
    return text


def token_length(entry: Entry) -> float:
    """In characters. Tools add tokens that no message holds, hence the floor."""
    characters = sum(len(message["content"]) for message in entry.messages)
    return max(characters / len(entry.tokens or "?"), 3 if entry.conversation.tools else 1)


def excerpts(earlier: str, own: str) -> tuple[str, str]:
    """Both texts, around their first difference."""
    at = common_prefix_len(earlier, own)
    start, stop = max(0, at - _BEFORE), at + _AFTER
    one, other = (
        ("…" if start else "") + text[start:stop] + ("…" if len(text) > stop else "")
        for text in (earlier, own)
    )
    return one, other
