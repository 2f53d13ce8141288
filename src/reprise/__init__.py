"""Reprise: an LLM server and library that never computes the same prefix twice.

The names in `__all__` are the public interface. Everything else may change.
"""

from reprise.engine_args import EngineArgs
from reprise.errors import GenerationError, InvalidValue, ModelError
from reprise.llm import LLM, TextPrompt, TokensPrompt
from reprise.outputs import CompletionOutput, Logprob, RequestOutput
from reprise.sampling_params import SamplingParams, StructuredOutputsParams
from reprise.version import __version__

__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineArgs",
    "GenerationError",
    "InvalidValue",
    "Logprob",
    "ModelError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]
