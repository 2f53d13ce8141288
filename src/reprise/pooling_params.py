"""How to embed or score from Python, and what that returns, in vLLM's shapes."""

from dataclasses import dataclass
from typing import Generic, TypeVar


@dataclass
class PoolingParams:
    dimensions: int | None = None
    """Keep only so many of a vector's first numbers."""
    use_activation: bool | None = None
    """Whether vectors are normalized and scores are probabilities. By default, the model says."""
    task: str | None = None
    """No effect: the method that is called says."""


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class ScoringOutput:
    score: float


Output = TypeVar("Output", EmbeddingOutput, ScoringOutput)


@dataclass
class PoolingRequestOutput(Generic[Output]):
    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True
