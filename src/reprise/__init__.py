"""Reprise: an LLM server and library that never computes the same prefix twice.

The names in `__all__` are the public interface. Everything else may change.
"""

from reprise.engine_args import EngineArgs
from reprise.errors import GenerationError, InvalidValue, ModelError
from reprise.llm import LLM, TextPrompt, TokensPrompt
from reprise.lora import LoRARequest
from reprise.outputs import CompletionOutput, Logprob, RequestOutput
from reprise.pooling_params import (
    EmbeddingOutput,
    PoolingParams,
    PoolingRequestOutput,
    ScoringOutput,
)
from reprise.sampling_params import SamplingParams, StructuredOutputsParams
from reprise.version import __version__

__all__ = [
    "LLM",
    "CompletionOutput",
    "EmbeddingOutput",
    "EngineArgs",
    "GenerationError",
    "InvalidValue",
    "LoRARequest",
    "Logprob",
    "ModelError",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]
