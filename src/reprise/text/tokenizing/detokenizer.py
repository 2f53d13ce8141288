"""Incremental detokenization."""

from collections.abc import Sequence

from reprise.text.tokenizing.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_CONTEXT = 4  # Enough tokens for the bytes of one character.
_MAX_HELD = 16


class Detokenizer:
    """Gives each token's text, but holds back the start of a character until the rest arrives.

    A token's text can depend on the token before it, so new tokens are decoded together with the
    last ones released.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool) -> None:
        self._decode = tokenizer.backend_tokenizer.decode
        self._skip_special = skip_special
        self._held: list[int] = []
        self._set_context(list(prompt[-_CONTEXT:]))
        if _REPLACEMENT in self._context_text:
            self._set_context(tokenizer.encode("a", add_special_tokens=False))

    def add(self, token: int) -> str:
        self._held.append(token)
        text = self._pending()
        if text.endswith(_REPLACEMENT) and len(self._held) < _MAX_HELD:
            return ""
        if text:
            self._set_context(self._held)
        self._held = []
        return text

    def flush(self) -> str:
        """What is held back, at the end of an answer."""
        return self._pending() if self._held else ""

    def _pending(self) -> str:
        text: str = self._decode(self._context + self._held, self._skip_special)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # With byte fallback, one bad byte spoils the whole run of bytes that it joins.
        return str(self._decode(self._held, self._skip_special))

    def _set_context(self, tokens: list[int]) -> None:
        self._context = tokens
        self._context_text: str = self._decode(tokens, self._skip_special)
