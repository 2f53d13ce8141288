"""Turning a log's records into entries, with the server's own protocol code."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import date
from typing import Annotated, Any

from pydantic import BaseModel, Field, StrictInt, ValidationError

from reprise.config import EngineConfig
from reprise.engine.input_processor import InputProcessor
from reprise.errors import InvalidValue
from reprise.insight.replay.entries import PROMPT_ROLE, Entry, rendered
from reprise.records import Record
from reprise.server.http.errors import describe
from reprise.server.http.json_io import is_too_deep
from reprise.server.logs.wrappers import Exchange, batch_members, exchanges, time_of
from reprise.server.logs.writer import LoggedSettings
from reprise.server.protocols.body import Many, Object
from reprise.server.protocols.completions import CompletionBody
from reprise.server.protocols.detection import parse_body, prompt_scores
from reprise.text.chat.conversation import Conversation
from reprise.text.chat.normalize import normalize_message
from reprise.validation import require_integer, require_token_ids

_TOO_DEEP = "It is nested too deeply."


class OwnLine(BaseModel):
    """What `--request-log` writes beside the body."""

    reprise: LoggedSettings
    tenant: str
    adapter: str | None = None
    resets: int
    prompt_tokens: int
    cached_tokens: int
    computed_tokens: Annotated[int, Field(ge=0)] | None = None
    resume_points: Many[Annotated[int, Field(ge=0)]] = []
    output_token_ids: Many[Many[StrictInt]] = []


def own_line(record: Object) -> OwnLine | None:
    try:
        return OwnLine.model_validate(record) if isinstance(record.get("reprise"), dict) else None
    except ValidationError as error:
        raise InvalidValue(describe(error.errors())[0]) from error


class LogReader:
    def __init__(self, processor: InputProcessor, field: str | None) -> None:
        self.bad_lines: defaultdict[str, list[int]] = defaultdict(list)  # By what is wrong.
        self.models: Counter[str] = Counter()
        self._processor = processor
        if processor.illustrator:
            from reprise.pictures.reader import LoggedPictureReader

            processor.illustrator.reader = LoggedPictureReader(EngineConfig())
        self._field = field
        self._run: str | None = None
        self._resets: Counter[str] = Counter()

    def entries(self, records: Iterable[Record]) -> Iterator[Entry]:
        """Rendered entries. A record with any fault gives none, and is added to `bad_lines`."""
        for line, record in records:
            if isinstance(record, str):
                self.bad_lines[f"It {record}"].append(line)
                continue
            for member in batch_members(record, self._field):
                try:
                    entries = list(self._read(line, member))
                except InvalidValue as error:
                    self.bad_lines[str(error)].append(line)
                except RecursionError:
                    self.bad_lines[_TOO_DEEP].append(line)
                else:
                    yield from entries

    def _read(self, line: int, record: Object) -> Iterator[Entry]:
        own, time = own_line(record), time_of(record)
        for exchange in exchanges(record, self._field):
            for entry in self._requests(line, exchange, not own):
                entry = rendered(entry._replace(time=time), self._processor)
                if not (entry.text or entry.tokens):
                    raise InvalidValue("The prompt is empty.")
                yield self._with_own_fields(entry, own) if own else entry

    def _requests(self, line: int, exchange: Exchange, is_foreign: bool) -> Iterator[Entry]:
        if is_too_deep(exchange.logged):  # Later code walks the body recursively.
            raise InvalidValue(_TOO_DEEP)
        body, processor = parse_body(exchange.body, exchange.url), self._processor
        if body.model and is_foreign:  # Our own log has one model, whatever it was called.
            self.models[body.model[:100]] += 1
        truncate = body.truncate_prompt_tokens
        if truncate is not None:
            require_integer("truncate_prompt_tokens", truncate, -1)
        entry = Entry(
            line,
            exchange.logged,
            Conversation(()),
            truncate=processor.max_model_len - 1 if truncate == -1 else truncate,
            salt=body.cache_salt,
            keeps_start=body.truncation_side == "right",
            reads_cache=not body.skip_reading_prefix_cache,
            prompt_scores=prompt_scores(body),
            kept=0 if body.skip_writing_prefix_cache else None,
            replies=tuple(
                filter(None, (self._reply_tokens(exchange, r) for r in exchange.replies))
            ),
        )
        if not isinstance(body, CompletionBody):
            conversation = processor.fitted(body.conversation(), body.answer_limit, root=b"")
            yield entry._replace(conversation=_normalized(conversation))
            return
        for prompt in body.prompts:
            own = entry._replace(replies=()) if len(body.prompts) > 1 else entry
            if isinstance(prompt, str):
                own = own._replace(add_special_tokens=body.add_special_tokens)
            else:
                require_token_ids("prompt", prompt, processor.vocab_size)
                own = own._replace(tokens=own.truncated(array("I", prompt)))
                prompt = processor.tokenizer.decode(prompt)
            yield own._replace(
                conversation=Conversation([{"role": PROMPT_ROLE, "content": prompt}])
            )

    def _reply_tokens(self, exchange: Exchange, reply: str | list[Object]) -> "array[int] | None":
        """None if they cannot be worked out. The last is never computed, so 0 stands in for it."""
        processor, encode = self._processor, self._processor.tokenizer.encode
        if isinstance(reply, str):
            return array("I", [*encode(reply, False), 0])
        # The model is taken to have written its calls as the template does.
        field = "messages" if "messages" in exchange.body else "input"
        turns = exchange.body.get(field)
        turns = turns if isinstance(turns, list) else [{"role": "user", "content": turns}]
        with suppress(InvalidValue):
            asked, answered = (
                parse_body(exchange.body | {field: own}, exchange.url)
                for own in (turns, turns + reply)
            )
            if not isinstance(asked, CompletionBody) and not isinstance(answered, CompletionBody):
                day = date.today()  # Any will do, if both have it.
                prompt, _ = processor.render(replace(asked.conversation(), day=day))
                finished = replace(answered.conversation(), add_generation_prompt=False, day=day)
                whole, _ = processor.render(finished)
                if whole.startswith(prompt):
                    return array("I", encode(whole[len(prompt) :].rstrip(), False))
        return None

    def _with_own_fields(self, entry: Entry, own: OwnLine) -> Entry:
        for reply in own.output_token_ids:
            require_token_ids("output_token_ids", reply, self._processor.vocab_size)
        restarted = self._run not in (None, own.reprise.run)
        if restarted:
            self._resets.clear()
        cleared = own.resets != self._resets[own.tenant]
        self._run, self._resets[own.tenant] = own.reprise.run, own.resets
        return entry._replace(
            tenant=own.tenant,
            adapter=own.adapter,
            kept=own.computed_tokens if entry.kept is None else entry.kept,
            replies=tuple(array("I", reply) for reply in own.output_token_ids),
            resume_points=tuple(own.resume_points),
            restarted=restarted,
            cleared=cleared,
            # Without caching the server's count is 0, which the replay should not match.
            reported=(own.prompt_tokens, own.cached_tokens if own.reprise.caching else None),
        )


def _normalized(conversation: Conversation) -> Conversation:
    """With each message's text in one string, and no pixels. Tool calls stay as logged."""
    messages: list[dict[str, Any]] = []
    for given in conversation.messages:
        if message := normalize_message(given):
            if "tool_calls" in message:
                calls = given.get("tool_calls") or given["function_call"]
                message["tool_calls"] = calls if isinstance(calls, list) else [calls]
            messages.append(message)
    pictures = {mark: replace(own, source=b"") for mark, own in conversation.pictures.items()}
    return replace(conversation, messages=messages, pictures=pictures)
