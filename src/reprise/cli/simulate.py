"""`reprise simulate`"""

import gc
import json
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from reprise.config import EngineConfig
from reprise.insight.replay import hit_tokens
from reprise.insight.trace import read_trace
from reprise.validation import require_integer

_PERCENTS = (1, 2, 5, 10, 20, 50)
_POLICIES = ("lru", "hit-density", "belady")


def simulate(
    trace: Path,
    *,
    block_size: int = 512,
    capacity_blocks: int | None = None,
    eviction_policy: Literal["lru", "hit-density", "belady"] | None = None,
    as_json: Annotated[bool, Parameter(name="--json", negative="")] = False,
) -> None:
    """Replay a trace through the cache, with no model, to see what a size or a policy would hit.

    Parameters
    ----------
    trace
        In Mooncake's format: JSON lines with input_length and hash_ids.
    block_size
        The tokens that each of the trace's ids stands for.
    capacity_blocks
        The cache's size. Without it, a table shows several sizes and every policy.
    eviction_policy
        By default, the server's. belady is the optimum, which no server can reach.
    as_json
        Print JSON.
    """
    from rich.console import Console
    from rich.table import Column, Table
    from tqdm import tqdm

    require_integer("block_size", block_size, 1)
    gc.disable()  # A replay makes many objects, and no cycles.
    requests = read_trace(trace, block_size)
    policies: tuple[str, ...] = (eviction_policy,) if eviction_policy else _POLICIES
    sizes = sorted({max(1, requests.distinct_blocks * percent // 100) for percent in _PERCENTS})
    if capacity_blocks is not None:
        require_integer("capacity_blocks", capacity_blocks, 1)
        sizes, policies = [capacity_blocks], (eviction_policy or EngineConfig.eviction_policy,)

    runs = [(size, policy) for size in sizes for policy in policies]
    hits = {run: hit_tokens(requests, *run) for run in tqdm(runs, leave=False, disable=None)}
    rates = {run: tokens / max(1, requests.prompt_tokens) for run, tokens in hits.items()}
    if as_json:
        results = [
            {
                "capacity_blocks": size,
                "eviction_policy": policy,
                "requests": len(requests.chains),
                "prompt_tokens": requests.prompt_tokens,
                "hit_tokens": hits[size, policy],
                "hit_rate": rates[size, policy],
            }
            for size, policy in runs
        ]
        print(json.dumps(results[0] if capacity_blocks else {"results": results}, indent=2))
        return
    columns = (Column(name, justify="right") for name in ("Blocks", "Tokens", *policies))
    table = Table(*columns, title=f"Hit rate of {len(requests.chains):,} requests", box=None)
    for size in sizes:
        shown = (f"{rates[size, policy]:.2%}" for policy in policies)
        table.add_row(f"{size:,}", f"{size * block_size:,}", *shown)
    Console().print(table)
