"""Checking and tokenizing a prompt, and making a `Request` of it.

None of this touches the engine's state, so it runs on any thread.
"""

import random
import time
import uuid
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from reprise.cache.boundaries import Boundaries
from reprise.cache.chain import Chain
from reprise.config import EngineConfig
from reprise.engine.illustrated import Illustrated, Illustrator
from reprise.engine.request import Request, RequestOptions
from reprise.errors import ContextOverflow, InvalidValue
from reprise.models.adapters.reader import AdapterReader
from reprise.models.generation import GenerationDefaults
from reprise.notices import notice
from reprise.sampling_params import SamplingParams
from reprise.text.chat.cache_control import prefixes_by_ttl, with_user_text
from reprise.text.chat.conversation import Conversation
from reprise.text.chat.renderer import ChatRenderer
from reprise.text.chat.shortening import possible_starts, without_turns_before
from reprise.text.diff import common_prefix_len
from reprise.text.formats.harmony import end_tokens
from reprise.text.formats.reply import ReplyFormat
from reprise.text.tokenizing.pieces import PIECE_CHARS
from reprise.text.tokenizing.tokenizer import Tokenizer, well_formed
from reprise.tiers.stack import Tiers
from reprise.validation import require_integer, require_token_ids

if TYPE_CHECKING:
    from reprise.models.vision.family import Vision
    from reprise.text.grammar.compiler import GrammarCompiler

MAX_SALT_LENGTH = 128
Prompt = str | Sequence[int] | Illustrated


class InputProcessor:
    def __init__(
        self,
        config: EngineConfig,
        tokenizer: Tokenizer | None,
        defaults: GenerationDefaults,
        vocab_size: int,
        max_model_len: int,
        tiers: Tiers | None = None,
        resumes_anywhere: bool = True,
        max_positions: int = 0,
        vision: "Vision | None" = None,
        adapter_reader: AdapterReader | None = None,
    ) -> None:
        """`max_positions` is the longest context that the model could have."""
        self.defaults = defaults
        self._bans = defaults.bans.within(vocab_size)
        self.vocab_size = vocab_size
        self.max_model_len = max_model_len
        self._max_positions = max_positions
        self._config = config
        self._tiers = tiers
        self._adapter_reader = adapter_reader
        self.optional_tokenizer = tokenizer
        self._seeds = random.Random(None if config.seed is None else int(config.seed))
        eos_tokens = {*defaults.eos_token_ids, tokenizer.eos_token_id if tokenizer else None}
        self._eos_tokens, turn_ends = end_tokens(
            {t for t in eos_tokens if t is not None and t < vocab_size},
            tokenizer.convert_tokens_to_ids if tokenizer else lambda _: None,
        )
        special = frozenset(tokenizer.all_special_ids if tokenizer else ())
        self.boundaries = None if resumes_anywhere else Boundaries(turn_ends, special)
        self._template_variables = config.template_variables
        self.illustrator = None
        if (
            vision
            and tokenizer
            and tokenizer.convert_tokens_to_ids(vision.tags.placeholder) is not None
        ):
            self.illustrator = Illustrator(vision, tokenizer, config)

    @property
    def tokenizer(self) -> Tokenizer:
        if self.optional_tokenizer is None:
            raise InvalidValue(
                "This model has no tokenizer loaded. Send token ids, and use no text options."
            )
        return self.optional_tokenizer

    @property
    def adapter_reader(self) -> AdapterReader:
        if self._adapter_reader is None:
            raise InvalidValue("Adapters need enable_lora. Start again with that.", "lora_request")
        return self._adapter_reader

    def sampling_params(self, max_tokens: int | None, **overrides: Any) -> SamplingParams:
        """The model's own defaults, overridden by each value that is not None."""
        given = {name: value for name, value in overrides.items() if value is not None}
        return SamplingParams(max_tokens=max_tokens, **self.defaults.sampling | given)

    @cached_property
    def renderer(self) -> ChatRenderer:
        config = self._config
        parsers = config.tool_call_parser, config.reasoning_parser
        tags = self.illustrator.vision.tags if self.illustrator else None
        return ChatRenderer(self.tokenizer, None, *parsers, config.sort_tools, tags)

    @cached_property
    def grammars(self) -> "GrammarCompiler":
        from reprise.text.grammar.compiler import GrammarCompiler

        return GrammarCompiler(self.tokenizer, self.vocab_size, self._eos_tokens)

    def render(
        self, conversation: Conversation, template: str | None = None
    ) -> tuple[str, ReplyFormat]:
        renderer = replace(self.renderer, template=template) if template else self.renderer
        variables = {**self._template_variables, **conversation.variables}
        return renderer.render(replace(conversation, variables=variables))

    def with_pictures(self, conversation: Conversation, root: bytes | None) -> Conversation:
        """If the model reads them, its pictures are read and marked. If not, they become notes."""
        return self.illustrator.marked(conversation, root) if self.illustrator else conversation

    def prompt_of(
        self, conversation: Conversation, root: bytes | None, template: str | None = None
    ) -> tuple[str | Illustrated, ReplyFormat]:
        """Without a `root`, it neither reads nor fills any cache."""

        def tokenize(text: str) -> Sequence[int]:
            if root is None:
                return self.tokenizer.encode(text, add_special_tokens=False)
            return self._tokens(text, root, False, RequestOptions(), "messages")

        conversation = self.with_pictures(conversation, root)
        text, reply_format = self.render(conversation, template)
        if self.illustrator and conversation.pictures:
            return self.illustrator.of_chat(text, conversation.pictures, tokenize), reply_format
        return text, reply_format

    def illustrated(
        self, prompt: str | Sequence[int], pictures: Sequence[object], root: bytes
    ) -> Illustrated:
        """A plain prompt that has a placeholder for each of these pictures."""
        if not self.illustrator:
            raise InvalidValue("This model reads no pictures. Leave them out.", "multi_modal_data")
        if not isinstance(prompt, str):
            require_token_ids("prompt", prompt, self.vocab_size)
        read = self.illustrator.reader.read(pictures, root, "multi_modal_data")
        return self.illustrator.of_prompt(prompt, read, self.tokenizer.encode)

    def count_tokens(self, conversation: Conversation) -> int:
        prompt, _ = self.prompt_of(conversation, None)
        return self.tokenizer.count(prompt) if isinstance(prompt, str) else len(prompt)

    def chat(
        self,
        conversation: Conversation,
        params: SamplingParams,
        options: RequestOptions,
        template: str | None = None,
    ) -> Request:
        conversation = self.fitted(conversation, params.max_tokens, options.namespace.root)
        prompt, reply_format = self.prompt_of(conversation, options.namespace.root, template)
        request = self.request(prompt, params, options, reply_format, add_special_tokens=False)
        pinned, chain = [*request.pinned], request.chain
        for seconds, start in prefixes_by_ttl(conversation).items():
            with suppress(InvalidValue):  # A template may refuse a conversation that is cut there.
                marked = self._tokens_continued(start, "?", chain.root, template)
                pinned.append((common_prefix_len(marked.tokens, chain.tokens), seconds))
        return request.with_pins(pinned)

    def fitted(
        self, conversation: Conversation, max_tokens: int | None, root: bytes
    ) -> Conversation:
        """Without as many of its oldest turns as must go, if it allows that."""
        conversation = self.with_pictures(conversation, root)
        if not conversation.may_drop_turns:
            return conversation
        limit = self.max_model_len - min(max_tokens or self.max_model_len, self.max_model_len // 8)

        def fits(start: int) -> bool:
            with suppress(ContextOverflow):
                prompt, _ = self.prompt_of(without_turns_before(conversation, start), root)
                return len(self._tokens(prompt, root, False, RequestOptions(), "messages")) <= limit
            return False

        if fits(0):
            return conversation
        notice("A conversation has outgrown the context, so its oldest turns are left out.")
        # At about four characters to a token, each step drops a quarter of the context.
        lengths = self.illustrator.lengths(conversation.pictures) if self.illustrator else {}
        picture_chars = {mark: 4 * tokens for mark, tokens in lengths.items()}
        starts = possible_starts(conversation, self.max_model_len, picture_chars)
        first = bisect_left(starts, True, hi=len(starts) - 1, key=fits)
        return without_turns_before(conversation, starts[first])

    def prefix(self, start: Conversation, options: RequestOptions) -> Illustrated:
        """The tokens that all conversations with this start share, up to the user's next words."""
        start = self.with_pictures(start, root := options.namespace.root)
        one, other = (self._tokens_continued(start, text, root) for text in ("This", "How"))
        return one.before(common_prefix_len(one.tokens, other.tokens))

    def _tokens_continued(
        self, start: Conversation, text: str, root: bytes, template: str | None = None
    ) -> Illustrated:
        prompt, _ = self.prompt_of(with_user_text(start, text), root, template)
        tokens = self._tokens(prompt, root, False, RequestOptions(), "messages")
        return Illustrated(tokens, ()) if isinstance(prompt, str) else prompt

    def request(
        self,
        prompt: Prompt,
        params: SamplingParams,
        options: RequestOptions,
        reply_format: ReplyFormat | None = None,
        *,
        add_special_tokens: bool = True,
        root: bytes | None = None,
    ) -> Request:
        """Raises InvalidValue for anything that cannot run. Only a chat has a `reply_format`.

        `root` stands in for the namespace's, for stored tokens whose salt is not known.
        """
        arrival, field = time.monotonic(), "messages" if reply_format else "prompt"
        reply_format = reply_format or ReplyFormat()
        # The reply's parser needs its tags, even if they are special tokens.
        special_tags = (tag in self.tokenizer.all_special_tokens for tag in reply_format.tags)
        skip_special = params.skip_special_tokens and not any(special_tags)
        # `replace` also checks the parameters again, since the caller may have changed them.
        params = replace(params, skip_special_tokens=skip_special, **self._logprob_counts(params))
        self._check(params, options)
        if params.thinking_token_budget is not None and field == "prompt":
            raise InvalidValue(
                "thinking_token_budget needs a chat, whose template says how reasoning ends.",
                "thinking_token_budget",
            )
        if self._config.scheduling_policy != "priority":
            options = replace(options, priority=0)
        root = root or options.namespace.root
        tokens = self._tokens(prompt, root, add_special_tokens, options, field)
        text = prompt.text if isinstance(prompt, Illustrated) else prompt
        chain = self.chain(prompt, tokens, root)
        chain.key(len(tokens) // chain.block_size)  # Hashed here, off the engine's thread.
        grammar = None
        if params.structured_outputs or reply_format.constrains_calls:
            grammar = self.grammars.compile(params.structured_outputs, reply_format)
        limits = (self.max_model_len - len(tokens), params.max_tokens, self.defaults.max_tokens)
        ends = self._eos_tokens if grammar or not params.ignore_eos else ()
        request = Request(
            id=uuid.uuid4().hex,
            arrival_time=arrival,
            prompt=well_formed(text) if isinstance(text, str) else None,
            chain=chain,
            pictures=prompt.pictures if isinstance(prompt, Illustrated) else (),
            params=params,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed,
            max_tokens=min(limit for limit in limits if limit is not None),
            end_tokens=frozenset(ends),
            bad_word_ids=self._bad_word_ids(params.bad_words or []),
            bans=self._bans,
            reply_format=reply_format,
            grammar=grammar,
            options=options,
            lookup=self._tiers.look_up(options.namespace.realm, chain) if self._tiers else None,
            resume_points=self.boundaries.resume_points(chain.ids()) if self.boundaries else {},
        )
        pins = [(len(tokens), options.retention)]
        return request.with_pins(pins) if options.retention else request

    def chain(self, prompt: Prompt, tokens: Sequence[int], root: bytes) -> Chain:
        if self.illustrator and isinstance(prompt, Illustrated) and prompt.pictures:
            return self.illustrator.chain(prompt, root, self._config.block_size)
        return Chain(root, tokens, self._config.block_size)

    def logprob_count(self, field: str, count: int) -> int:
        """Checked against --max-logprobs. As in vLLM, -1 means the whole vocabulary."""
        given = self._config.max_logprobs
        most = self.vocab_size if given == -1 else max(given, EngineConfig.max_logprobs)
        require_integer(field, count, -1)
        if (count := self.vocab_size if count == -1 else count) > most:
            raise InvalidValue(
                f"{field} asks for {count} logprobs, which is greater than max allowed: {most}. "
                "Ask for fewer, or raise --max-logprobs.",
                field,
            )
        return count

    def _logprob_counts(self, params: SamplingParams) -> dict[str, Any]:
        counts = {field: getattr(params, field) for field in ("logprobs", "prompt_logprobs")}
        return {field: self.logprob_count(field, n) for field, n in counts.items() if n is not None}

    def _check(self, params: SamplingParams, options: RequestOptions) -> None:
        for field in ("stop_token_ids", "allowed_token_ids", "logit_bias", "logprob_token_ids"):
            require_token_ids(field, getattr(params, field) or (), self.vocab_size)
        if params.stop_strings:
            _ = self.tokenizer  # Raises if there is none.
        check_salt(options.namespace.salt)
        require_integer("priority", options.priority, -(2**63), 2**63)

    def _tokens(
        self,
        prompt: Prompt,
        root: bytes,
        add_special_tokens: bool,
        options: RequestOptions,
        field: str,
    ) -> Sequence[int]:
        room, truncate = self.max_model_len - 1, options.truncate
        if truncate is not None:
            require_integer("truncate_prompt_tokens", truncate, -1, self.max_model_len)
        kept = truncate and (room if truncate == -1 else min(truncate, room))
        if isinstance(prompt, Illustrated):
            _check_pictures(prompt, kept, field)
            prompt = prompt.tokens
        # Few texts have so many characters to a token, so only such a one is counted first.
        if isinstance(prompt, str) and len(prompt) > max(PIECE_CHARS, 6 * (kept or room)):
            if kept:
                prompt = self.tokenizer.clipped(prompt, kept, options.keeps_start)
            elif (count := self.tokenizer.count(prompt, limit=room)) > room:
                raise self._overflow(count, field, "at least ")
        if not isinstance(prompt, str):
            tokens = prompt
        elif add_special_tokens:
            tokens = self.tokenizer.encode(prompt)
        else:
            (tokens,) = self.tokenizer.encode_conversations([prompt], scope=root)
        if kept:
            tokens = tokens[:kept] if options.keeps_start else tokens[-kept:]
        if not len(tokens):
            message = f"The decoder prompt cannot be empty. Send at least one token in {field}."
            raise InvalidValue(message, field)
        if len(tokens) > room:
            raise self._overflow(len(tokens), field)
        require_token_ids(field, tokens, self.vocab_size)
        return tokens

    def _overflow(self, tokens: int, field: str, bound: str = "") -> ContextOverflow:
        """It starts with vLLM's words, which clients look for."""
        advice = ""
        if self.max_model_len < self._max_positions:
            flag = "--max-model-len" if self._config.context_tokens else "--kv-cache-memory-bytes"
            advice = (
                f", or restart with a larger {flag} for a context of up to {self._max_positions}"
            )
        return ContextOverflow(
            f"This model's maximum context length is {self.max_model_len} tokens. However, your "
            f"prompt contains {bound}{tokens} input tokens, which leaves no room for an answer. "
            f"Shorten {field}{advice}.",
            field,
            (tokens, self.max_model_len - 1),
        )

    def _bad_word_ids(self, words: list[str]) -> tuple[tuple[int, ...], ...]:
        spellings = (space + word.lstrip() for word in words for space in ("", " "))
        encoded = (self.tokenizer.encode(text, add_special_tokens=False) for text in spellings)
        return tuple(tuple(ids) for ids in encoded if ids and ids[-1] < self.vocab_size)


def _check_pictures(prompt: Illustrated, kept: int | None, field: str) -> None:
    if prompt.pictures and kept and kept < len(prompt):
        raise InvalidValue(
            "A prompt with pictures cannot be truncated. Send fewer pictures or less text.",
            "truncate_prompt_tokens",
        )
    if prompt.pictures and prompt.pictures[-1].runs[-1].stop == len(prompt):
        raise InvalidValue(f"{field} ends within a picture. Add the token that closes it.", field)


def check_salt(salt: object) -> None:
    if salt is not None and not (
        isinstance(salt, str) and 0 < len(salt) <= MAX_SALT_LENGTH and not set(salt) & set("@/\\\0")
    ):
        raise InvalidValue(
            f"cache_salt must be a string of 1 to {MAX_SALT_LENGTH} characters, without @, /, "
            "backslash or NUL. A random URL-safe token makes a good one.",
            "cache_salt",
        )
