"""What a request returns, in vLLM's shapes."""

from dataclasses import dataclass, field

from reprise.lora import LoRARequest


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str | None


# The scores at one position, by token id: the token that stands there, then the likeliest ones.
Scores = dict[int, Logprob]


@dataclass
class CompletionOutput:
    """One of a request's `n` answers."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[Scores] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestMetrics:
    """Times on the clock of `time.monotonic`. Each is zero until it has happened."""

    queued_ts: float
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0

    @property
    def first_token_latency(self) -> float:
        return self.first_token_ts - self.queued_ts


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    metrics: RequestMetrics
    prompt_logprobs: list[Scores | None] | None = None
    finished: bool = False
    num_cached_tokens: int = 0
    num_cache_creation_tokens: int = 0
    lora_request: LoRARequest | None = None
