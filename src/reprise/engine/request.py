"""The engine's input. Every protocol and entry point turns its own into a `Request`."""

from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from reprise.backends.weights import Rows
from reprise.cache.chain import Chain
from reprise.cache.labels import Namespace
from reprise.cache.sequence import RetentionPriority
from reprise.engine.illustrated import Illustrated, Placed
from reprise.models.adapters.reader import Adapter
from reprise.models.generation import TokenBans
from reprise.sampling_params import SamplingParams
from reprise.text.formats.reply import ReplyFormat
from reprise.tiers.tier import TierLookup

if TYPE_CHECKING:
    from reprise.text.grammar.matcher import GrammarMatcher


class RawRequest(NamedTuple):
    """The HTTP request that a `Request` was made from."""

    url: str
    body: dict[str, Any]


@dataclass(frozen=True, kw_only=True, slots=True)
class RequestOptions:
    """Everything about a request that is neither its prompt nor a sampling parameter."""

    tenant: str = ""  # Whose share of the engine it runs in.
    namespace: Namespace = field(default_factory=Namespace)  # Whose cache it uses.
    adapter: Adapter | None = None
    priority: int = 0
    truncate: int | None = None  # Keep only this many of the prompt's tokens,
    keeps_start: bool = False  # and by default its last ones.
    retention: float = 0  # Seconds to pin the whole prompt for.
    raw_request: RawRequest | None = None
    outputs: Rows | None = None  # Which of the head's outputs each delta is to carry, if any.

    def __post_init__(self) -> None:
        """So that no caller can forget to give an adapter a cache of its own."""
        if self.adapter:
            namespace = self.namespace._replace(adapter=self.adapter.digest)
            object.__setattr__(self, "namespace", namespace)


@dataclass(frozen=True, eq=False, slots=True)
class Request:
    """A checked prompt with every default filled in. Its progress is in `RequestState`."""

    id: str
    arrival_time: float
    prompt: str | None  # None if it came as token ids.
    chain: Chain
    params: SamplingParams
    seed: int
    max_tokens: int
    end_tokens: frozenset[int]  # The model's own, unless they are ignored.
    bad_word_ids: tuple[tuple[int, ...], ...]
    bans: TokenBans  # The model's own.
    reply_format: ReplyFormat
    grammar: "GrammarMatcher | None"  # In its initial state. Each branch takes a copy.
    options: RequestOptions
    lookup: "Future[TierLookup] | None"  # What the tiers, if there are any, had on arrival.
    resume_points: Mapping[int, RetentionPriority]  # Where later prompts are likely to resume.
    pictures: tuple[Placed, ...] = ()
    pinned: tuple[tuple[int, float], ...] = ()  # Prefixes to pin, as (tokens, seconds).
    # For each branch, the tokens that a replica generated before it failed.
    prior_tokens: tuple[tuple[int, ...], ...] = ()

    @property
    def needs_logits(self) -> bool:
        """Whether its deltas tell more of a row than the token that was drawn."""
        is_scored = self.params.logprobs is not None or bool(self.params.logprob_token_ids)
        return is_scored or self.options.outputs is not None

    @property
    def tokenized(self) -> Illustrated:
        """From which a request for the same prompt can be made."""
        return Illustrated(self.chain.tokens, self.pictures, self.prompt)

    def with_pins(self, prefixes: Collection[tuple[int, float]]) -> "Request":
        return replace(self.resumable_at(tokens for tokens, _ in prefixes), pinned=tuple(prefixes))

    def resumable_at(self, prefixes: Iterable[int]) -> "Request":
        """Ask that a later prompt can resume after the last whole block of each prefix."""
        ends = (tokens - tokens % self.chain.block_size for tokens in prefixes)
        return replace(
            self,
            resume_points={**self.resume_points, **dict.fromkeys(ends, RetentionPriority.HIGH)},
        )

    @property
    def own_raw_request(self) -> RawRequest:
        """An HTTP request for this prompt alone. A completion may have come with several."""
        raw_request = self.options.raw_request
        if raw_request and not raw_request.url.startswith("/v1/completions"):
            return raw_request
        body = raw_request.body if raw_request else {"cache_salt": self.options.namespace.salt}
        prompt = self.prompt or self.chain.tokens.tolist()
        return RawRequest("/v1/completions", body | {"prompt": prompt})
