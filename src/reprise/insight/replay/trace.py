"""Reading a trace in Mooncake's format: a line for each request, with an id for each block."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from reprise.cache.chain import Chain
from reprise.cache.labels import Namespace
from reprise.errors import InvalidValue
from reprise.files import read_records


class Call(NamedTuple):
    time: float | None  # In seconds.
    prompt_tokens: int
    output_tokens: float


@dataclass(frozen=True)
class Trace:
    chains: list[Chain]  # A trace's block stands in a chain as one token.
    calls: list[Call]
    block_size: int
    prompt_tokens: int
    distinct_blocks: int


def read_trace(path: Path, block_size: int) -> Trace:
    """A prompt's last block is left out unless it is full."""
    numbers: dict[Any, int] = {}
    chains, calls, root = [], [], Namespace().root
    for place, request in read_records(path):
        length, ids = request.get("input_length"), request.get("hash_ids")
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
        chains.append(
            Chain(root, [numbers.setdefault(id_, len(numbers)) for id_ in ids[:whole]], 1)
        )
        time, output = (_amount(request.get(name)) for name in ("timestamp", "output_length"))
        calls.append(Call(time and time / 1000, int(length), output or 0))
    prompt_tokens = sum(call.prompt_tokens for call in calls)
    return Trace(chains, calls, block_size, prompt_tokens, len(numbers))


def _amount(value: Any) -> float | None:
    return value if isinstance(value, int | float) and 0 <= value < 2**63 else None
