"""Turning a text, or a pair of texts, into the tokens that a pooling model expects."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, groupby
from typing import NamedTuple

from tokenizers.normalizers import BertNormalizer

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

_GROUP = 64  # So many inputs are tokenized at once,
_SHORT = 16  # if they have at most so many characters for each token of the model's length.


class _Text(NamedTuple):
    text: str
    most: int = 0  # It is first cut to so many tokens, unless that is 0.
    is_document: bool = False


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
        normalizer = tokenizer.backend_tokenizer.normalizer
        if isinstance(normalizer, BertNormalizer) and recipe.is_uncased is not None:
            normalizer.lowercase = recipe.is_uncased  # As in transformers, the config decides.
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

    def encode(self, inputs: Sequence[Input], rules: Rules, field: str) -> list[Encoded]:
        """One for each input, but two for a pair if the model embeds. An error names `field`."""
        known: dict[_Text, list[int]] = {}
        encoded = []
        for start in range(0, len(inputs), _GROUP):
            group = dict(enumerate(inputs[start : start + _GROUP], start))
            texts = {at: self._texts(own, rules) for at, own in group.items()}
            known |= self._tokenized(set(chain(*texts.values())) - known.keys(), rules)
            for at, own in group.items():
                name, parts = f"{field}[{at}]", {text: known[text] for text in texts[at]}
                if isinstance(own, list):
                    encoded.append(self._from_ids(own, rules, name))
                elif isinstance(own, str) or self._recipe.task == "score":
                    encoded.append(self._from_texts(parts, rules, name))
                else:
                    for text, called in zip(parts, ("query", name), strict=True):
                        encoded.append(self._from_texts({text: parts[text]}, rules, called))
        return encoded

    def _texts(self, own: Input, rules: Rules) -> list[_Text]:
        if isinstance(own, list):
            return []
        if isinstance(own, str):
            return [_Text(self._recipe.prompt + own)]
        # A decoder that scores has the prompt in its template, an encoder before the query.
        prompt, embeds = self._recipe.prompt, self._recipe.task == "embed"
        query = (prompt if embeds or self._recipe.is_encoder else "") + own.query
        document = (prompt if embeds else "") + own.document
        return [_Text(query, rules.query_tokens), _Text(document, rules.document_tokens, True)]

    def _tokenized(self, texts: set[_Text], rules: Rules) -> dict[_Text, list[int]]:
        """Of a long text, only the end that can matter is kept."""
        cased = {own: own.text.lower() if self._recipe.lowercases else own.text for own in texts}
        short = [own for own in texts if len(own.text) <= min(_SHORT * self.limit, PIECE_CHARS)]
        whole = self.tokenizer([cased[own] for own in short], False).input_ids
        tokens: dict[_Text, list[int]] = dict(zip(short, whole, strict=True))
        for own in texts.difference(short):
            most, keeps_start = max(own.most, self.limit), bool(own.most) or rules.keeps_start
            tokens[own] = self.tokenizer.encode_end(cased[own], most, keeps_start)
        return {text: own[: text.most or None] for text, own in tokens.items()}

    def _room(self, rules: Rules) -> int:
        return self.limit if rules.truncate in (None, -1) else rules.truncate or 0

    def _from_texts(self, texts: dict[_Text, list[int]], rules: Rules, at: str) -> Encoded:
        if len(texts) == 2 and not self._recipe.is_encoder:
            return self._checked(self._in_template(texts, rules), rules, at)
        parts, size = [*texts.values()], self._frame.size if rules.add_special_tokens else 0
        if rules.truncate:
            parts = _fitted(parts, self._room(rules) - size, rules)
        encoded = self._frame.around(parts) if size else Encoded([*chain(*parts)])
        return self._checked(encoded, rules, at)

    def _from_ids(self, tokens: list[int], rules: Rules, at: str) -> Encoded:
        self._check_ids(tokens, rules, at)
        if rules.truncate and len(tokens) > self._room(rules):
            opening, closing = self._frame.gaps[0], self._frame.gaps[-1]
            inner = tokens[len(opening) : len(tokens) - len(closing)]
            if [*opening, *inner, *closing] == tokens:
                framed = rules._replace(add_special_tokens=True)
                return self._from_texts({_Text(""): inner}, framed, at)
            tokens = _cut(tokens, self._room(rules), rules)
        return self._checked(Encoded(tokens), rules, at)

    def _checked(self, encoded: Encoded, rules: Rules, at: str) -> Encoded:
        if not encoded.tokens:
            raise InvalidValue(f"{at} is empty. Send at least one token.", at.partition("[")[0])
        if (count := len(encoded.tokens)) > (room := self._room(rules)):
            message = (_CUT_TOO_FAR if rules.truncate else _TOO_LONG).format(room, at, count)
            raise ContextOverflow(message, at.partition("[")[0], (count, room))
        if max(encoded.tokens) >= self._vocab_size or min(encoded.tokens) < 0:
            require_token_ids(at, encoded.tokens, self._vocab_size)
        return encoded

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

    def _in_template(self, texts: dict[_Text, list[int]], rules: Rules) -> Encoded:
        """A text's tokens depend on what is around it, so cut texts are tokenized again."""
        parts, room = [*texts.values()], self._room(rules)
        spare = room + (not rules.truncate)  # Any more would be refused all the same.
        while True:
            kept = [
                own.text
                if len(part) == len(texts[own]) < (own.most or self.limit + 1)
                else self.tokenizer.excerpt(part)
                for own, part in zip(texts, _fitted(parts, spare, rules), strict=True)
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
