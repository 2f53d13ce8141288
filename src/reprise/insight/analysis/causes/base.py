"""What all detectors have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import ClassVar, NamedTuple

from reprise.insight.replay.entries import PROMPT_ROLE, Entry
from reprise.insight.replay.log import CacheSettings, LogReplay
from reprise.text.chat.conversation import Message
from reprise.text.chat.pictures import MARK
from reprise.text.diff import common_prefix_len

# Less repeated text than this is a stock phrase, and not worth moving anything for.
MIN_TOKENS = 32
_CHARS_BEFORE, _CHARS_AFTER = 40, 60  # In an excerpt.


class Example(NamedTuple):
    """Where one request differs from an earlier one."""

    number: int
    earlier: int
    excerpts: tuple[str, str]  # The earlier request's comes first.
    message: int = 0  # The index of the message that differs,
    field: str | None = None  # or else the name of the field.


class Place(NamedTuple):
    """One of the places that a fix must change, to give what it promises."""

    where: str
    sample: str
    lost_tokens: int  # An estimate, to rank them by.


class Fix(NamedTuple):
    advice: str
    # Takes all of a log's entries in order, and gives them as if the advice had been followed.
    apply: Callable[[Iterable[Entry]], Iterable[Entry]] = iter
    cache: CacheSettings | None = None
    places: tuple[Place, ...] = ()  # The most costly first.


class Detector(ABC):
    cause: ClassVar[str]

    def __init__(self) -> None:
        self.tokens = 0  # An estimate of what is lost. Only a replay gives the true count.
        self.requests: set[int] = set()
        self.example: Example | None = None

    def record(self, example: Example, tokens: int) -> None:
        self.example = self.example or example
        if example.number not in self.requests:
            self.requests.add(example.number)
            self.tokens += tokens

    @abstractmethod
    def fixes(self, replay: LogReplay) -> list[Fix]:
        """Alternatives, of which the best is reported."""


class Pair:
    """A request, and an earlier one that has some of the tokens that it missed."""

    def __init__(self, entry: Entry, earlier: Entry, numbers: tuple[int, int], weight: float):
        self.entry, self.earlier, self.numbers = entry, earlier, numbers
        self.weight = weight  # How many requests it stands for in the sample.
        self.index = common_prefix_len(entry.messages, earlier.messages)  # The first that differs.

    @property
    def role(self) -> str | None:
        """The role of the first message that differs, if it is the same in both."""
        own, other = (e.messages[self.index : self.index + 1] for e in (self.entry, self.earlier))
        return own[0]["role"] if own and other and own[0]["role"] == other[0]["role"] else None

    @cached_property
    def texts(self) -> tuple[str, str]:
        own, other = (e.messages[self.index]["content"] for e in (self.entry, self.earlier))
        return own, other

    @cached_property
    def start(self) -> int:
        """Where the texts first differ."""
        return common_prefix_len(*self.texts)

    @cached_property
    def min_chars(self) -> float:
        return MIN_TOKENS * chars_per_token(self.entry)

    def tokens(self, chars: int) -> int:
        return round(self.weight * chars * MIN_TOKENS / self.min_chars)

    def common_after(self, past_answers: bool = True) -> int:
        """How many characters the two have in common from the next message on."""
        common, rest = 0, slice(self.index + 1, None)
        tools = self.entry.conversation.tools
        # Most templates write the tools after the system prompt.
        is_system = self.index < self.entry.conversation.system_messages
        if is_system and tools == self.earlier.conversation.tools:
            common = sum(len(str(tool["function"])) for tool in tools)
        for own, other in zip(self.entry.messages[rest], self.earlier.messages[rest], strict=False):
            if own["role"] != other["role"] or (own["role"] == "assistant" and not past_answers):
                break
            if own != other:
                return common + common_prefix_len(full_text(own), full_text(other))
            common += len(full_text(own))
        return common

    def example(self) -> Example:
        return Example(*self.numbers, excerpts(*reversed(self.texts)), self.index)


class MessageDetector(Detector):
    """Detects a cause in the text of the messages of one role."""

    def __init__(self, role: str) -> None:
        super().__init__()
        self.role = role
        self.subject = "the prompt" if role == PROMPT_ROLE else f"the {role} message"

    @abstractmethod
    def lost_chars(self, pair: Pair) -> int:
        """What the pair would share but for this cause. It also notes what `fixes` will need."""

    def examine(self, pair: Pair) -> bool:
        if lost := self.lost_chars(pair):
            self.record(pair.example(), pair.tokens(lost))
        return bool(lost)


def rewrite_fix(advice: str, role: str, rewrite: Callable[[str], str]) -> Fix:
    """A fix that rewrites the text of every message of one role."""

    def fixed(message: Message) -> Message:
        wanted = message["role"] == role
        return {**message, "content": rewrite(message["content"])} if wanted else message

    return Fix(advice, partial(map, lambda e: e.with_messages(list(map(fixed, e.messages)))))


def full_text(message: Message) -> str:
    """A message's text, with the arguments of its tool calls."""
    text: str = message["content"]
    for call in message.get("tool_calls", ()):
        text += f"\n{call.get('function', call).get('arguments')}"
    return text


def chars_per_token(entry: Entry) -> float:
    """Tools add tokens that no message holds, hence the floor."""
    chars = sum(len(message["content"]) for message in entry.messages)
    return max(chars / len(entry.tokens or "?"), 3 if entry.conversation.tools else 1)


def excerpts(earlier: str, own: str) -> tuple[str, str]:
    """Both texts, around their first difference."""
    earlier, own = (MARK.sub("[picture]", text) for text in (earlier, own))
    at = common_prefix_len(earlier, own)
    start, stop = max(0, at - _CHARS_BEFORE), at + _CHARS_AFTER
    one, other = ("…" * bool(start) + t[start:stop] + "…" * (len(t) > stop) for t in (earlier, own))
    return one, other
