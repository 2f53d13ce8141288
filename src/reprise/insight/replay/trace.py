"""Replaying a trace in Mooncake's format: a line for each request, with an id for each block."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from reprise.cache.chain import Chain
from reprise.cache.eviction import LeastRecent
from reprise.cache.labels import Namespace
from reprise.cache.pool import BlockPool
from reprise.errors import InvalidValue
from reprise.files import read_records
from reprise.insight.replay.loop import Replayer


class TraceRequest(NamedTuple):
    chain: Chain  # Each of the trace's blocks is one token in it, and so one block of size 1.
    time: float | None  # In seconds.
    prompt_tokens: int
    output_tokens: float


class Trace(NamedTuple):
    requests: list[TraceRequest]
    block_size: int
    prompt_tokens: int
    distinct_blocks: int


def read_trace(path: Path, block_size: int) -> Trace:
    """A prompt's last block is left out unless it is full."""
    numbers: dict[Any, int] = {}
    requests, root = [], Namespace().root
    for place, record in read_records(path):
        length, ids = record.get("input_length"), record.get("hash_ids")
        listed = isinstance(ids, list) and all(isinstance(id_, int | float | str) for id_ in ids)
        if not listed or not isinstance(length, int | float) or length < 0 or length % 1:
            raise InvalidValue(f"{place} needs input_length, a count, and hash_ids, a list of ids.")
        assert isinstance(ids, list)
        whole = int(length) // block_size
        if len(ids) - whole not in (0, 1):
            raise InvalidValue(
                f"{place} has {len(ids)} hash_ids for {length} tokens, so its blocks are not of "
                f"{block_size} tokens. Give the trace's own --block-size."
            )
        chain = Chain(root, [numbers.setdefault(id_, len(numbers)) for id_ in ids[:whole]], 1)
        time, output = (_amount(record.get(name)) for name in ("timestamp", "output_length"))
        requests.append(TraceRequest(chain, time and time / 1000, int(length), output or 0))
    prompt_tokens = sum(request.prompt_tokens for request in requests)
    return Trace(requests, block_size, prompt_tokens, len(numbers))


class Belady(LeastRecent):
    """The optimal policy: it evicts what is next needed latest, which takes knowing the future."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._future: list[list[int]] = []  # For each request, last first: its blocks' next uses.
        next_use: dict[int, int] = {}
        for number, (chain, *_) in reversed(list(enumerate(trace.requests))):
            self._future.append([next_use.get(id_, len(trace.requests)) for id_ in chain.tokens])
            next_use.update(dict.fromkeys(chain.tokens, number))

    def use(self, blocks: Sequence[int], hashes: Sequence[int]) -> None:
        self._ranks.update(zip(blocks, (-when for when in self._future.pop()), strict=False))


def hit_tokens(trace: Trace, capacity: int, policy: str) -> int:
    """Requests are served one at a time, and their answers take no room."""
    replayer = Replayer(BlockPool(capacity, Belady(trace) if policy == "belady" else policy))
    return sum(replayer.run(request.chain) for request in trace.requests) * trace.block_size


def _amount(value: Any) -> float | None:
    return value if isinstance(value, int | float) and 0 <= value < 2**63 else None
