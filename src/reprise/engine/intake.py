"""Checking a prompt and its parameters, and making a request of them.

None of this touches the engine's state, so it runs on any thread.
"""

import random
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from reprise.cache.chain import Chain, root_key
from reprise.config import EngineConfig
from reprise.engine.request import Request
from reprise.errors import InvalidValue
from reprise.models.generation import GenerationDefaults
from reprise.outputs import CompletionOutput, RequestMetrics, RequestOutput
from reprise.sampling_params import SamplingParams
from reprise.text.tokenizer import Tokenizer, well_formed
from reprise.validation import require_integer, require_token_ids

MAX_SALT_LENGTH = 128


class Intake:
    def __init__(
        self,
        config: EngineConfig,
        tokenizer: Tokenizer | None,
        defaults: GenerationDefaults,
        vocab_size: int,
        max_model_len: int,
    ) -> None:
        self.defaults = defaults
        self.vocab_size = vocab_size
        self.max_model_len = max_model_len
        self._config = config
        self._tokenizer = tokenizer
        self._seeds = random.Random(config.seed)
        self._eos_tokens = set(defaults.eos_token_ids)
        if tokenizer and tokenizer.eos_token_id is not None:
            self._eos_tokens.add(tokenizer.eos_token_id)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise InvalidValue(
                "This model has no tokenizer loaded. Send token ids, and use no text options."
            )
        return self._tokenizer

    def sampling_params(self, max_tokens: int | None, **chosen: Any) -> SamplingParams:
        """The model's own defaults, overridden by each choice that is not None."""
        given = {name: value for name, value in chosen.items() if value is not None}
        return SamplingParams(max_tokens=max_tokens, **self.defaults.sampling | given)

    def request(
        self,
        prompt: str | Sequence[int],
        params: SamplingParams,
        *,
        salt: str | None = None,
        tenant: str = "",
        priority: int = 0,
        add_special_tokens: bool = True,
        truncate: int | None = None,
        field: str = "prompt",
    ) -> Request:
        """Raises InvalidValue, which calls the prompt `field`, for anything that cannot run."""
        arrival = time.monotonic()
        params = replace(params)  # Checks it again: the caller may have changed it since.
        self._check_params(params)
        _check_salt(salt)
        require_integer("priority", priority, -(2**63), 2**63)
        root = root_key(tenant, salt)
        tokens = self._tokens(prompt, root, add_special_tokens, truncate, field)
        chain = Chain(root, tokens, self._config.block_size)
        chain.key(len(tokens) // chain.block_size)  # Hashed here, off the engine's thread.

        limits = (self.max_model_len - len(tokens), params.max_tokens, self.defaults.max_tokens)
        end_tokens = set(params.stop_token_ids or ())
        if not params.ignore_eos:
            end_tokens |= {token for token in self._eos_tokens if token < self.vocab_size}
        return Request(
            chain=chain,
            params=params,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed,
            max_tokens=min(limit for limit in limits if limit is not None),
            end_tokens=frozenset(end_tokens),
            banned_runs=self._banned_runs(params.bad_words or []),
            tenant=tenant,
            priority=priority if self._config.scheduling_policy == "priority" else 0,
            result=RequestOutput(
                request_id=uuid.uuid4().hex,
                prompt=well_formed(prompt) if isinstance(prompt, str) else None,
                prompt_token_ids=chain.tokens.tolist(),
                outputs=[CompletionOutput(index) for index in range(params.n)],
                metrics=RequestMetrics(arrival),
            ),
        )

    def _check_params(self, params: SamplingParams) -> None:
        for field in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            require_token_ids(field, getattr(params, field) or (), self.vocab_size)
        if params.stop_strings:
            _ = self.tokenizer

    def _tokens(
        self,
        prompt: str | Sequence[int],
        root: bytes,
        add_special_tokens: bool,
        truncate: int | None,
        field: str,
    ) -> Sequence[int]:
        room = self.max_model_len - 1
        if truncate is not None:
            require_integer("truncate_prompt_tokens", truncate, -1, self.max_model_len)
        if not isinstance(prompt, str):
            tokens = prompt
        elif not truncate and not self.tokenizer.could_fit(prompt, room):
            raise self._too_long(f"{len(prompt)} characters", field)
        elif add_special_tokens:
            tokens = self.tokenizer.encode(prompt)
        else:
            tokens = self.tokenizer.encode_conversation(prompt, scope=root)
        if truncate:
            tokens = tokens[-(room if truncate == -1 else min(truncate, room)) :]
        if not len(tokens):
            raise InvalidValue(f"{field} is empty. Send at least one token.", field)
        if len(tokens) > room:
            raise self._too_long(f"{len(tokens)} tokens", field)
        require_token_ids(field, tokens, self.vocab_size)
        return tokens

    def _too_long(self, size: str, field: str) -> InvalidValue:
        # Agents look for the words "maximum context length" to know when to compact their history.
        return InvalidValue(
            f"This model's maximum context length is {self.max_model_len} tokens, answer "
            f"included, but {field} has {size}. Shorten it, or restart with a larger "
            "--max-model-len.",
            field,
        )

    def _banned_runs(self, words: list[str]) -> tuple[tuple[int, ...], ...]:
        spellings = (space + word.lstrip() for word in words for space in ("", " "))
        runs = (tuple(self.tokenizer.encode(text, add_special_tokens=False)) for text in spellings)
        return tuple(run for run in runs if run and run[-1] < self.vocab_size)


def _check_salt(salt: object) -> None:
    if salt is not None and not (
        isinstance(salt, str) and 0 < len(salt) <= MAX_SALT_LENGTH and not set(salt) & set("@/\\\0")
    ):
        raise InvalidValue(
            f"cache_salt must be a string of 1 to {MAX_SALT_LENGTH} characters, without @, /, "
            "backslash or NUL. A random URL-safe token makes a good one.",
            "cache_salt",
        )
