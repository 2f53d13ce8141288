"""A log's requests in one shape, whatever their protocol."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from datetime import date
from itertools import islice
from typing import Any, NamedTuple

from reprise.engine.input_processor import InputProcessor
from reprise.errors import InvalidValue
from reprise.text.chat.conversation import Conversation, Message
from reprise.text.tokenizing.tokenizer import Tokenizer

PROMPT_ROLE = "prompt"  # The role of the one message that stands for a completion's text.
_BATCH_SIZE, _BATCHES_AHEAD = 128, 2


class Entry(NamedTuple):
    """A request. Each message's content is one string."""

    line: int
    body: Mapping[str, Any]  # As it was logged.
    conversation: Conversation
    text: str = ""  # The rendered prompt, until it is tokenized.
    tokens: "array[int] | None" = None
    add_special_tokens: bool = False
    truncate: int | None = None
    keeps_start: bool = False
    tenant: str = ""
    salt: str | None = None
    adapter: str | None = None
    reads_cache: bool = True
    prompt_scores: int | None = None  # How many it wants for each token, if it wants any.
    kept: int | None = None  # How many of its tokens stayed cached, if not all.
    replies: "tuple[array[int], ...]" = ()
    resume_points: tuple[int, ...] = ()  # Where the server kept a hybrid model resumable.
    time: float | None = None
    restarted: bool = False  # Whether the server restarted just before it.
    cleared: bool = False  # Whether its tenant's cache was reset just before it.
    reported: tuple[int, int | None] | None = None  # The server's prompt and cached tokens.

    @property
    def messages(self) -> Sequence[Message]:
        return self.conversation.messages

    def truncated(self, tokens: "array[int]") -> "array[int]":
        if not self.truncate:
            return tokens
        return tokens[: self.truncate] if self.keeps_start else tokens[-self.truncate :]

    def with_messages(self, messages: list[Message]) -> "Entry":
        return self if messages == self.messages else self.with_conversation(messages=messages)

    def with_conversation(self, **changes: Any) -> "Entry":
        """With these fields of its conversation replaced. It must be rendered again."""
        conversation = replace(self.conversation, **changes)
        return self._replace(conversation=conversation, tokens=None, resume_points=())


class Spool:
    """A list of entries in a temporary file, so that a log need not fit in memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = array("Q", [0])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, number: int) -> Entry:
        start, stop = self._ends[number], self._ends[number + 1]
        self._file.flush()
        return Entry._make(pickle.loads(os.pread(self._file.fileno(), stop - start, start)))

    def __iter__(self) -> Iterator[Entry]:
        return map(self.__getitem__, range(len(self)))

    def append(self, entry: Entry) -> None:
        try:
            self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(tuple(entry))))
        except OSError as error:
            raise InvalidValue(
                f"Cannot keep the log in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR "
                "to a folder with room for a few copies of it."
            ) from error


def with_progress(entries: Iterable[Entry], name: str) -> Iterable[Entry]:
    from tqdm import tqdm

    return tqdm(entries, name, leave=False, unit=" requests", disable=None)


def rendered(entry: Entry, processor: InputProcessor) -> Entry:
    if entry.tokens is not None:
        return entry
    if entry.messages and entry.messages[0]["role"] == PROMPT_ROLE:
        return entry._replace(text=entry.messages[0]["content"])
    # A fix marks the messages from which it has moved all the text.
    messages = [message for message in entry.messages if not message.get("emptied")]
    day = date.fromtimestamp(entry.time) if entry.time else date.today()
    conversation = replace(entry.conversation, messages=messages, day=day)
    prompt, _ = processor.prompt_of(conversation, None)
    if isinstance(prompt, str):
        return entry._replace(text=prompt)
    return entry._replace(tokens=processor.chain(prompt, prompt.tokens, b"").ids())


def tokenized(entries: Iterable[Entry], tokenizer: Tokenizer) -> Iterator[Entry]:
    """Gives tokens to the entries that have only text, a few batches ahead on another thread."""
    rest, pending = iter(entries), deque[Future[list[Entry]]]()
    with ThreadPoolExecutor(1) as executor:
        while batch := list(islice(rest, _BATCH_SIZE)):
            pending.append(executor.submit(_with_tokens, batch, tokenizer))
            if len(pending) > _BATCHES_AHEAD:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def _with_tokens(batch: list[Entry], tokenizer: Tokenizer) -> list[Entry]:
    texts = [
        [e.text for e in batch if e.tokens is None and e.add_special_tokens == special]
        for special in (False, True)
    ]
    chats = iter(tokenizer.encode_conversations(texts[False], scope=b""))
    plain = iter(tokenizer(texts[True]).input_ids)
    for number, entry in enumerate(batch):
        if entry.tokens is None:
            tokens = array("I", next(plain if entry.add_special_tokens else chats))
            batch[number] = entry._replace(text="", tokens=entry.truncated(tokens))
    return batch
