"""A model's tokenizer and chat templates."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from reprise.errors import InvalidValue, ModelError
from reprise.files import read_json, read_text
from reprise.text.memo import EncodingMemo
from reprise.text.template import Message, read_templates, render

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_SURROGATE = re.compile("[\ud800-\udfff]")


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

    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        path = folder / "tokenizer.json"
        source = read_text(path)
        try:
            self.backend_tokenizer = backend = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # The library raises nothing more specific.
            raise ModelError(f"Cannot read {path}: {error}. Download the model again.") from error
        backend.no_truncation()
        backend.no_padding()

        config = read_json(folder / "tokenizer_config.json", optional=True)
        if "added_tokens_decoder" not in config:
            config |= read_json(folder / "special_tokens_map.json", optional=True)
        self.special_tokens_map: dict[str, str] = {
            name: token if isinstance(token, str) else token["content"]
            for name in (f"{role}_token" for role in _ROLES)
            if (token := config.get(name))
        }
        self.bos_token, self.bos_token_id = self._special("bos_token")
        self.eos_token, self.eos_token_id = self._special("eos_token")
        self.pad_token, self.pad_token_id = self._special("pad_token")
        added = backend.get_added_tokens_decoder()
        self.all_special_ids = [id_ for id_, token in added.items() if token.special]
        self.all_special_tokens = [added[id_].content for id_ in self.all_special_ids]
        self.vocab_size: int = backend.get_vocab_size(with_added_tokens=False)
        self._templates = read_templates(folder, config, chat_template)
        self._memo = EncodingMemo(added.values(), lambda texts: self._encode(texts, False))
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

    def encode_conversation(self, text: str, scope: bytes) -> Sequence[int]:
        """`encode` with no tokens added, but quick for messages seen before in the same scope."""
        return self._memo.encode(well_formed(text), scope)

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

    def get_vocab(self) -> dict[str, int]:
        return dict(self.backend_tokenizer.get_vocab())

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        find = self.backend_tokenizer.id_to_token
        return [find(id_) for id_ in ids] if isinstance(ids, Iterable) else find(ids)

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        find = self.backend_tokenizer.token_to_id
        return find(tokens) if isinstance(tokens, str) else [find(token) for token in tokens]

    def could_fit(self, text: str, tokens: int) -> bool:
        """False if the text is sure to take more than so many tokens. Costs nothing to ask."""
        return len(text) <= 16 * tokens or len(text) <= self._longest_token * tokens

    def apply_chat_template(
        self,
        conversation: Sequence[Message],
        tools: Sequence[dict[str, Any]] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **variables: Any,
    ) -> Any:
        """The conversation's token ids or, without `tokenize`, its text."""
        variables |= {"tools": tools, "add_generation_prompt": add_generation_prompt}
        text = self.render_chat(conversation, chat_template, variables, continue_final_message)
        return self.encode(text, add_special_tokens=False) if tokenize else text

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
        # Unlike `encode`, this releases the GIL and skips the offsets.
        encodings = self.backend_tokenizer.encode_batch_fast(
            [well_formed(text) for text in texts], add_special_tokens=add_special_tokens
        )
        return [encoding.ids for encoding in encodings]
