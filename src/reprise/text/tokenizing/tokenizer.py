"""A model's tokenizer and chat templates."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import tokenizers

from reprise.errors import InvalidValue
from reprise.text.chat.conversation import Message
from reprise.text.chat.template import render
from reprise.text.tokenizing.encoding_cache import EncodingCache
from reprise.text.tokenizing.pieces import PIECE_CHARS, encode_in_pieces

_SURROGATE = re.compile("[\ud800-\udfff]")
_SPARE_TOKENS = 256  # Those near a cut may not be the whole text's.
_UNSUPPORTED = (
    "max_length",
    "padding",
    "return_assistant_tokens_mask",
    "return_tensors",
    "truncation",
)
# Byte-level vocabularies spell each byte that does not print with a character from U+0100 on.
_PRINTED = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTES = {chr(byte): byte for byte in _PRINTED} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTED}))
}


def well_formed(text: str) -> str:
    """Replace halves of surrogate pairs, which clients make when they cut strings."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


class Encoded(dict[str, Any]):
    """What calling a tokenizer returns. As in transformers, keys are attributes too."""

    @property
    def input_ids(self) -> Any:
        return self["input_ids"]


class Tokenizer:
    """The part of a transformers tokenizer that programs use, without transformers."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        special_tokens: dict[str, str],
        templates: Mapping[str, str],
    ) -> None:
        """Special tokens are keyed like "eos_token", and templates like "default"."""
        self.backend_tokenizer = backend
        self.special_tokens_map = special_tokens
        self.bos_token, self.bos_token_id = self._special("bos_token")
        self.eos_token, self.eos_token_id = self._special("eos_token")
        self.pad_token, self.pad_token_id = self._special("pad_token")
        added = backend.get_added_tokens_decoder()
        self.all_special_ids = [id_ for id_, token in added.items() if token.special]
        self.all_special_tokens = [added[id_].content for id_ in self.all_special_ids]
        self.vocab_size: int = backend.get_vocab_size(with_added_tokens=False)
        self._templates = templates
        self._cache = EncodingCache(added.values(), lambda texts: self._encode(texts, False))
        self._anchor = self.encode("a", add_special_tokens=False)[-1:]

    def __len__(self) -> int:
        return int(self.backend_tokenizer.get_vocab_size())

    def __bool__(self) -> bool:
        return True

    def __call__(self, text: str | list[str], add_special_tokens: bool = True) -> Encoded:
        if isinstance(text, str):
            return Encoded(input_ids=self.encode(text, add_special_tokens))
        return Encoded(input_ids=self._encode(text, add_special_tokens))

    @property
    def chat_template(self) -> str | None:
        return self._templates.get("default")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._encode([text], add_special_tokens)[0]

    def encode_conversations(self, texts: Iterable[str], scope: bytes) -> Sequence[Sequence[int]]:
        """`encode` with no tokens added, but quick for messages seen before in the same scope."""
        return self._cache.encode(map(well_formed, texts), scope)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = list(token_ids) if isinstance(token_ids, Iterable) else [token_ids]
        return str(self.backend_tokenizer.decode(ids, skip_special_tokens))

    def batch_decode(
        self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        # Unlike `decode`, this releases the GIL.
        lists = list(map(list, sequences))
        return list(self.backend_tokenizer.decode_batch(lists, skip_special_tokens))

    def piece(self, token: int) -> str:
        """A token's text in mid-sentence. Decoded alone, it may lose its leading space."""
        return self.decode([*self._anchor, token]).removeprefix(self.decode(self._anchor))

    def piece_bytes(self, token: int) -> bytes:
        """A token's bytes, which are exact even if it holds only part of a character."""
        text, spelled = self.piece(token), self.backend_tokenizer.id_to_token(token) or ""
        if "\ufffd" in text and re.fullmatch("<0x[0-9A-F]{2}>", spelled):
            return bytes.fromhex(spelled[3:5])
        if "\ufffd" in text and set(spelled) <= BYTES.keys():
            return bytes(map(BYTES.__getitem__, spelled))
        return text.encode()

    def tokenize(self, text: str) -> Any:
        return self.convert_ids_to_tokens(self.encode(text, add_special_tokens=False))

    def get_vocab(self) -> dict[str, int]:
        return dict(self.backend_tokenizer.get_vocab())

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        find = self.backend_tokenizer.id_to_token
        return [find(id_) for id_ in ids] if isinstance(ids, Iterable) else find(ids)

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        find = self.backend_tokenizer.token_to_id
        return find(tokens) if isinstance(tokens, str) else [find(token) for token in tokens]

    def count(self, text: str, limit: float = math.inf) -> int:
        """How many tokens the text has. Past the limit it stops, and gives a lower bound."""
        if (fewest := -(-len(text) // self._longest_token)) > limit:
            return fewest
        count = 0
        for piece in encode_in_pieces(text, self._encode_piece):
            if (count := count + len(piece)) > limit:
                break
        return count

    def encode_end(self, text: str, limit: int, keeps_start: bool) -> list[int]:
        """The first or the last tokens of a long text: more than `limit`, if it has so many."""
        tokens: list[int] = []
        for piece in encode_in_pieces(text, self._encode_piece):
            tokens = tokens + piece if keeps_start else (tokens + piece)[-limit - 1 :]
            if keeps_start and len(tokens) > limit:
                break
        return tokens[: limit + 1]

    def clipped(self, text: str, tokens: int, keeps_start: bool) -> str:
        """No more of the text than can matter to so many of its first, or its last, tokens."""
        chars = (tokens + _SPARE_TOKENS) * self._longest_token
        return text[:chars] if keeps_start else text[-chars:]

    def excerpt(self, tokens: Sequence[int]) -> str:
        """The text of a run from within a prompt, less any character that its ends cut in two."""
        return self.decode(tokens).strip("\ufffd")

    def apply_chat_template(
        self,
        conversation: Sequence[Message],
        tools: Sequence[dict[str, Any]] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = False,
        **variables: Any,
    ) -> Any:
        """The ids or, without `tokenize`, the text of a conversation or of each of several."""
        for name in filter(variables.get, _UNSUPPORTED):
            raise InvalidValue(
                f"{name} is not supported. Use transformers' tokenizer for it.", name
            )
        variables |= {"tools": tools, "add_generation_prompt": add_generation_prompt}
        several = bool(conversation) and isinstance(conversation[0], list | tuple)
        each: Any = conversation if several else [conversation]
        texts = [
            self.render_chat(c, chat_template, variables, continue_final_message) for c in each
        ]
        if not tokenize:
            return texts if several else texts[0]
        encoded = self(texts if several else texts[0], add_special_tokens=False)
        return encoded if return_dict else encoded.input_ids

    def render_chat(
        self,
        messages: Sequence[Message],
        template: str | None,
        variables: Mapping[str, Any],
        continue_final_message: bool = False,
    ) -> str:
        source = self.template_source(template, with_tools=variables["tools"] is not None)
        variables = {"documents": None, **self.special_tokens_map, **variables}
        return render(source, messages, variables, continue_final_message)

    def template_source(self, template: str | None, with_tools: bool) -> str:
        """`template` is the name of one of the model's templates, or a template itself."""
        name = "tool_use" if with_tools and "tool_use" in self._templates else "default"
        source = self._templates.get(template or name, template)
        if source and "{" not in source and source == template:
            raise InvalidValue(
                f"chat_template {template!r:.80} is neither a template nor the name of one. To use "
                "a file, give it when the model is loaded.",
                "chat_template",
            )
        if source is None:
            raise InvalidValue(
                "This model has no chat template. Give one with --chat-template, or send a "
                "plain prompt instead of messages.",
                "messages",
            )
        return source

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.get_vocab()))

    def _special(self, name: str) -> tuple[str | None, int | None]:
        token = self.special_tokens_map.get(name)
        return token, self.backend_tokenizer.token_to_id(token) if token else None

    def _encode(self, texts: Sequence[str], add_special_tokens: bool) -> list[list[int]]:
        if sum(map(len, texts)) <= PIECE_CHARS:
            return self._encode_at_once(texts, add_special_tokens)
        if len(texts) > 1:
            halves = texts[: len(texts) // 2], texts[len(texts) // 2 :]
            return [ids for half in halves for ids in self._encode(half, add_special_tokens)]
        ids = list(chain.from_iterable(encode_in_pieces(texts[0], self._encode_piece)))
        (framed,), bare = self._encode_at_once(["a"], add_special_tokens), self._encode_piece("a")
        at = framed.index(bare[0])
        return [framed[:at] + ids + framed[at + len(bare) :]]

    def _encode_piece(self, text: str) -> list[int]:
        return self._encode_at_once([text], False)[0]

    def _encode_at_once(self, texts: Sequence[str], add_special_tokens: bool) -> list[list[int]]:
        # Unlike `encode`, this releases the GIL and skips the offsets.
        encodings = self.backend_tokenizer.encode_batch_fast(
            [well_formed(text) for text in texts], add_special_tokens=add_special_tokens
        )
        return [encoding.ids for encoding in encodings]
