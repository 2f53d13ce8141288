"""Turning a text, or a pair of texts, into the tokens that a pooling model expects."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby

from reprise.errors import ContextOverflow, InvalidValue
from reprise.models.pooling.bert import Encoded
from reprise.models.pooling.recipe import Recipe
from reprise.pooling.job import Input, Pair, Rules
from reprise.text.tokenizing.pieces import PIECE_CHARS
from reprise.text.tokenizing.tokenizer import Tokenizer
from reprise.validation import require_integer, require_token_ids

log = logging.getLogger(__name__)
_TOO_LONG = (
    "This model's maximum context length is {} tokens. However, {} has at least {}. Shorten it, or "
    "set truncate_prompt_tokens to -1."
)
_CUT_TOO_FAR = "Only {} tokens are allowed, but {} needs {} even without its text."
_LANGCHAIN = "If they come from LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False."


class Frame:
    """The special tokens that a tokenizer puts before, between and after so many texts."""

    def __init__(self, tokenizer: Tokenizer, texts: int) -> None:
        probe = tokenizer.backend_tokenizer.encode("a", "a" if texts == 2 else None)
        self.gaps: list[list[int]] = [[] for _ in range(texts + 1)]
        gap = 0
        for owner, run in groupby(zip(probe.sequence_ids, probe.ids, strict=True), lambda x: x[0]):
            gap = gap if owner is None else owner + 1
            self.gaps[gap] += [token for own, token in run if own is None]
        self.size = sum(map(len, self.gaps))
        self._has_types = any(probe.type_ids)

    def around(self, parts: Sequence[Sequence[int]]) -> Encoded:
        tokens, start = [*self.gaps[0]], 0
        for part, gap in zip(parts, self.gaps[1:], strict=True):
            start = len(tokens)
            tokens += [*part, *gap]
        return Encoded(tokens, start if self._has_types else None)


class InputEncoder:
    """Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, recipe: Recipe, limit: int, vocab_size: int) -> None:
        self.tokenizer, self.limit = tokenizer, limit
        self._recipe, self._vocab_size = recipe, vocab_size
        self._frame = Frame(tokenizer, 2 if recipe.task == "score" and recipe.is_encoder else 1)
        if recipe.task == "score" and not recipe.is_encoder and not self._has_template:
            log.warning(
                "The chat template has no roles query and document, so each pair's texts are just "
                "joined. Put the model's prompt in them, or give its template as --chat-template."
            )

    def check(self, rules: Rules) -> None:
        if rules.truncate not in (None, -1):
            require_integer("truncate_prompt_tokens", rules.truncate, 1, self.limit)
        require_integer("max_tokens_per_query", rules.query_tokens, 0)
        require_integer("max_tokens_per_doc", rules.document_tokens, 0)
        if self.tokenizer.count(rules.instruction or "", self.limit) > self.limit:
            raise InvalidValue("instruction is longer than the model's context.", "instruction")

    def encode(self, inputs: dict[int, Input], rules: Rules, field: str) -> list[Encoded]:
        """The inputs are by their places in the request, which an error names."""
        prepared = {text: self._prepared(text) for text in set(_texts_of(inputs.values()))}
        short = [text for text, own in prepared.items() if len(own) <= PIECE_CHARS]
        tokens = self.tokenizer([prepared[text] for text in short], False).input_ids
        texts: dict[str, list[int]] = dict(zip(short, tokens, strict=True))
        for text in prepared.keys() - short:
            texts[text] = self.tokenizer.encode_end(prepared[text], self.limit, rules.keeps_start)
        return [self._encode(own, texts, rules, f"{field}[{at}]") for at, own in inputs.items()]

    def _prepared(self, text: str) -> str:
        if self._recipe.task == "embed":
            text = self._recipe.prompt + text
        return text.lower() if self._recipe.lowercases else text

    def _encode(self, own: Input, texts: dict[str, list[int]], rules: Rules, at: str) -> Encoded:
        room = self.limit if rules.truncate in (None, -1) else rules.truncate or 0
        if isinstance(own, list):
            self._check_ids(own, rules, at)
            encoded = Encoded(_cut(own, room, rules) if rules.truncate else own)
        elif isinstance(own, Pair) and not self._recipe.is_encoder:
            encoded = self._in_template(own, texts, rules, room)
        else:
            parts = self._parts(own, texts, rules)
            size = self._frame.size if rules.add_special_tokens else 0
            parts = _fitted(parts, room - size, rules) if rules.truncate else parts
            encoded = self._frame.around(parts) if size else Encoded(sum(parts, []))  # noqa: RUF017
        if not encoded.tokens:
            raise InvalidValue(f"{at} is empty. Send at least one token.", at.partition("[")[0])
        if (count := len(encoded.tokens)) > room:
            message = (_CUT_TOO_FAR if rules.truncate else _TOO_LONG).format(room, at, count)
            raise ContextOverflow(message, at.partition("[")[0], (count, room))
        require_token_ids(at, encoded.tokens, self._vocab_size)
        return encoded

    def _parts(self, own: str | Pair, texts: dict[str, list[int]], rules: Rules) -> list[list[int]]:
        if isinstance(own, str):
            return [texts[own]]
        limits = rules.query_tokens, rules.document_tokens
        return [texts[text][: most or None] for text, most in zip(own, limits, strict=True)]

    def _check_ids(self, tokens: list[int], rules: Rules, at: str) -> None:
        """Ids from another model's tokenizer would give a vector that means nothing."""
        opening = (
            self._frame.gaps[0] if rules.add_special_tokens and self._recipe.is_encoder else []
        )
        if tokens[: len(opening)] != opening or max(tokens, default=0) >= self._vocab_size:
            raise InvalidValue(
                f"The token ids of {at} are not from this model's tokenizer. Send text instead. "
                + _LANGCHAIN,
                "input",
            )

    def _in_template(
        self, pair: Pair, texts: dict[str, list[int]], rules: Rules, room: int
    ) -> Encoded:
        """A text's tokens depend on what is around it, so cut texts are tokenized again."""
        parts = self._parts(pair, texts, rules)
        spare = room + (not rules.truncate)  # Any more would be refused all the same.
        while True:
            kept = [
                text
                if len(part) == len(texts[text]) <= self.limit
                else self.tokenizer.excerpt(part)
                for text, part in zip(pair, _fitted(parts, spare, rules), strict=True)
            ]
            if self._has_template:
                tokens = self.tokenizer.encode(self._render(Pair(*kept), rules.instruction), False)
            else:
                tokens = self.tokenizer.encode("".join(kept), rules.add_special_tokens)
            if len(tokens) <= room or not rules.truncate or spare <= 0:
                return Encoded(tokens)
            spare = min(spare, sum(map(len, parts))) - (len(tokens) - room)

    def _render(self, pair: Pair, instruction: str | None) -> str:
        turns = {"system": instruction or self._recipe.prompt, **pair._asdict()}
        messages = [{"role": role, "content": text} for role, text in turns.items()]
        variables = {"tools": None} | ({"instruction": instruction} if instruction else {})
        return self.tokenizer.render_chat(messages[not turns["system"] :], None, variables)

    @cached_property
    def _has_template(self) -> bool:
        """One that takes any role at all is just a chat's."""
        with suppress(InvalidValue):
            probe, source = Pair("<1st>", "<2nd>"), self.tokenizer.chat_template or ""
            return "document" in source and all(text in self._render(probe, None) for text in probe)
        return False


def _texts_of(inputs: Iterable[Input]) -> Iterator[str]:
    for own in inputs:
        yield from own if isinstance(own, Pair) else [own] if isinstance(own, str) else []


def _cut(tokens: list[int], count: int, rules: Rules) -> list[int]:
    return tokens[:count] if rules.keeps_start else tokens[max(0, len(tokens) - count) :]


def _fitted(parts: list[list[int]], room: int, rules: Rules) -> list[list[int]]:
    """As transformers cuts a pair: the longer text loses tokens first, and keeps any odd one."""
    room, counts = max(0, room), [len(part) for part in parts]
    if len(parts) == 2 and sum(counts) > room:
        shorter = counts[0] > counts[1]
        counts[shorter] = min(counts[shorter], room // 2)
        counts[not shorter] = room - counts[shorter]
    return [_cut(part, min(count, room), rules) for part, count in zip(parts, counts, strict=True)]
