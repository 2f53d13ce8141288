"""Tokens and their logprobs, as OpenAI's and Ollama's protocols spell them."""

from dataclasses import dataclass
from typing import Any

from reprise.engine.input_processor import InputProcessor
from reprise.outputs import Scores


@dataclass(frozen=True)
class TokenSpelling:
    processor: InputProcessor
    by_id: bool = False

    def name(self, token: int, text: str | None) -> str:
        return f"token_id:{token}" if text is None or self.by_id else text

    def raw(self, token: int, text: str | None) -> bytes:
        is_partial = text and "\ufffd" in text
        return self.processor.tokenizer.piece_bytes(token) if is_partial else (text or "").encode()

    def scored(self, token: int, scores: Scores, top: int | None) -> dict[str, Any]:
        """The token, with the `top` likeliest of the scores, or with all of them."""

        def entry(token: int) -> dict[str, Any]:
            logprob, text = scores[token].logprob, scores[token].decoded_token
            raw = list(self.raw(token, text))
            return {"token": self.name(token, text), "logprob": logprob, "bytes": raw}

        ranked = sorted(scores, key=lambda token: scores[token].rank)
        return entry(token) | {"top_logprobs": list(map(entry, ranked[:top]))}
