"""The one request that every protocol turns into, and the pieces that its answer comes back in."""

from dataclasses import dataclass
from typing import NamedTuple

from reprise.cache.chain import Chain
from reprise.outputs import RequestOutput, Scores
from reprise.sampling_params import SamplingParams


@dataclass(frozen=True, eq=False, slots=True)
class Request:
    """A prompt that has passed every check, with nothing left to default."""

    chain: Chain
    params: SamplingParams
    seed: int
    max_tokens: int
    end_tokens: frozenset[int]
    banned_runs: tuple[tuple[int, ...], ...]
    tenant: str
    priority: int
    # The engine fills this in as it goes. Another thread may read what a delta has announced.
    result: RequestOutput


class Delta(NamedTuple):
    """One more token of one of a request's answers, or the failure of the whole request."""

    request: Request
    branch: int
    token: int = 0
    text: str = ""
    scores: Scores | None = None
    finish_reason: str | None = None
    seconds: float | None = None  # Since the branch's previous token, if it had one.
    last: bool = False  # Of the request.
    error: str | None = None
