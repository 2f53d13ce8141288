"""Sampling parameters and structured outputs, as in vLLM."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

from reprise.errors import InvalidValue
from reprise.validation import require_integer, require_number, require_type

MAX_N = 128
MAX_LOGPROB_TOKEN_IDS = 128
MAX_STRINGS = 64
MAX_STRING_LENGTH = 1024


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """What an answer must look like. Give one of the first five."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None

    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None

    field = "structured_outputs"  # The request field that errors name. A protocol may override it.

    def __post_init__(self) -> None:
        kinds = self.json, self.regex, self.choice or None, self.grammar, self.json_object or None
        if sum(kind is not None for kind in kinds) != 1:
            raise InvalidValue(
                f"{self.field} needs just one of json, regex, choice, grammar and json_object.",
                self.field,
            )

    @property
    def is_json(self) -> bool:
        return self.json is not None or bool(self.json_object)


@dataclass(kw_only=True)
class SamplingParams:
    """vLLM's sampling parameters, with its defaults. docs/library.md describes each."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None

    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    thinking_token_budget: int | None = None

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    detokenize: bool = True
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    skip_reading_prefix_cache: bool | None = None
    skip_writing_prefix_cache: bool | None = None
    extra_args: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        for name in ("allowed_token_ids", "stop_token_ids", "logprob_token_ids", "bad_words"):
            if (given := getattr(self, name)) is not None:
                require_type(name, None if isinstance(given, str) else given, Collection, "a list")
                setattr(self, name, list(given))
        require_type("stop", self.stop or (), Collection, "a string or a list")
        require_type("logit_bias", self.logit_bias or {}, dict, "a dict")
        if wanted := self.structured_outputs:
            require_type("structured_outputs", wanted, StructuredOutputsParams)
        if self.seed == -1:  # As in vLLM.
            self.seed = None
        require_integer("n", self.n, 1, MAX_N)
        require_number("temperature", self.temperature, 0, 1e6)
        require_number("top_p", self.top_p, 0, 1)
        require_integer("top_k", self.top_k, -1)
        require_number("min_p", self.min_p, 0, 1)
        require_number("presence_penalty", self.presence_penalty, -2, 2)
        require_number("frequency_penalty", self.frequency_penalty, -2, 2)
        require_number("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        for bias in (self.logit_bias or {}).values():
            require_number("logit_bias", bias, -100, 100)
        if self.seed is not None:
            _require_seed(self.seed)
        if self.thinking_token_budget == -1:  # As in vLLM.
            self.thinking_token_budget = None
        require_integer("thinking_token_budget", self.thinking_token_budget or 0, 0)
        if self.allowed_token_ids is not None and not len(self.allowed_token_ids):
            raise InvalidValue(
                "allowed_token_ids is empty. List a token, or leave it out.", "allowed_token_ids"
            )
        if self.max_tokens is not None:
            require_integer("max_tokens", self.max_tokens, 1)
        _require_min_tokens(self.min_tokens, self.max_tokens or 2**31)
        if len(self.logprob_token_ids or ()) > MAX_LOGPROB_TOKEN_IDS:
            raise InvalidValue(
                f"logprob_token_ids has over {MAX_LOGPROB_TOKEN_IDS} ids. Ask for fewer.",
                "logprob_token_ids",
            )
        for field in ("logprobs", "prompt_logprobs"):
            if getattr(self, field) is not None:
                require_integer(field, getattr(self, field), -1)
        _require_strings("stop", self.stop_strings)
        _require_strings("bad_words", self.bad_words or [])
        if self.stop_strings and not self.detokenize:
            raise InvalidValue("stop needs text. Set detokenize, or use stop_token_ids.", "stop")

    @property
    def stop_strings(self) -> list[str]:
        if not self.stop:
            return []
        return [self.stop] if isinstance(self.stop, str) else list(self.stop)

    def clone(self) -> Self:
        return copy.deepcopy(self)


# Programs match vLLM's words in these two.
def _require_min_tokens(count: int, most: int) -> None:
    require_integer("min_tokens", count, -(2**63), 2**63)
    if not 0 <= count <= most:
        bound = (
            "greater than or equal to 0"
            if count < 0
            else f"less than or equal to max_tokens={most}"
        )
        raise InvalidValue(f"min_tokens must be {bound}, got {count}.", "min_tokens")


def _require_seed(seed: int) -> None:
    low, high = -(2**63), 2**64 - 1
    try:
        require_integer("seed", seed, low, high)
    except InvalidValue as error:
        if not isinstance(seed, int) or isinstance(seed, bool):
            raise
        kind = "greater_than_equal" if seed < low else "less_than_equal"
        raise InvalidValue(f"1 validation error ({kind}): {error}", "seed") from None


def _require_strings(field: str, strings: list[str]) -> None:
    if len(strings) > MAX_STRINGS or not all(
        isinstance(string, str) and 0 < len(string) <= MAX_STRING_LENGTH for string in strings
    ):
        raise InvalidValue(
            f"{field} must hold at most {MAX_STRINGS} strings, "
            f"each of 1 to {MAX_STRING_LENGTH} characters.",
            field,
        )
