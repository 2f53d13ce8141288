"""`reprise simulate`"""

import gc
import json
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from reprise.config import EngineConfig
from reprise.errors import InvalidValue
from reprise.fleet.rule import Routing
from reprise.fleet.settings import FleetSettings
from reprise.fleet.simulation import replay_fleet
from reprise.insight.replay.trace import hit_tokens, read_trace
from reprise.validation import require_integer

_PERCENTS = (1, 2, 5, 10, 20, 50)
_POLICIES = ("lru", "hit-density", "belady")


def simulate(
    trace: Path,
    *,
    block_size: int = 512,
    capacity_blocks: int | None = None,
    eviction_policy: Literal["lru", "hit-density", "belady"] | None = None,
    replicas: int | None = None,
    routing: Routing = "cache-aware",
    as_json: Annotated[bool, Parameter(name="--json", negative="")] = False,
) -> None:
    """Replay a trace through the cache, with no model, to see what a size or a policy would hit.

    Args:
        trace: In Mooncake's format: JSON lines with input_length and hash_ids.
        block_size: The tokens that each of the trace's ids stands for.
        capacity_blocks: The cache's size. Without it, a table shows several sizes and every policy.
        eviction_policy: By default, the server's. belady is the optimum, which no server can reach.
        replicas: Split the cache among so many replicas.
        routing: How a request's replica is chosen.
        as_json: Print JSON.
    """
    from rich.console import Console
    from rich.table import Column, Table
    from tqdm import tqdm

    require_integer("block_size", block_size, 1)
    if capacity_blocks is not None:
        require_integer("capacity_blocks", capacity_blocks, 1)
    FleetSettings(replicas=replicas, routing=routing)  # It checks them.
    if replicas:
        require_integer("replicas", replicas, 1, capacity_blocks or replicas)
        if eviction_policy == "belady":
            raise InvalidValue("belady knows one cache's future, not a fleet's. Leave it out.")
    gc.disable()  # A replay makes many objects, and no cycles.
    recorded = read_trace(trace, block_size)
    every = [policy for policy in _POLICIES if not (replicas and policy == "belady")]
    policies = [eviction_policy] if eviction_policy else every
    shares = (recorded.distinct_blocks * percent // 100 for percent in _PERCENTS)
    sizes = sorted({max(replicas or 1, share) for share in shares})
    if capacity_blocks:
        sizes, policies = [capacity_blocks], [eviction_policy or EngineConfig.eviction_policy]

    def replay(size: int, policy: str) -> dict[str, Any]:
        fleet: dict[str, Any] = {}
        if replicas:
            hits, imbalance = replay_fleet(recorded, size, policy, replicas, routing)
            fleet = {"replicas": replicas, "routing": routing, "imbalance": imbalance}
        else:
            hits = hit_tokens(recorded, size, policy)
        return {
            "capacity_blocks": size,
            "eviction_policy": policy,
            "requests": len(recorded.requests),
            "prompt_tokens": recorded.prompt_tokens,
            "hit_tokens": hits,
            "hit_rate": hits / max(1, recorded.prompt_tokens),
            **fleet,
        }

    runs = [(size, policy) for size in sizes for policy in policies]
    results = {run: replay(*run) for run in tqdm(runs, leave=False, disable=None)}
    if as_json:
        listed = list(results.values())
        print(json.dumps(listed[0] if capacity_blocks else {"results": listed}, indent=2))
        return
    columns = (Column(name, justify="right") for name in ("Blocks", "Tokens", *policies))
    table = Table(*columns, title=f"Hit rate of {len(recorded.requests):,} requests", box=None)
    table.caption = "Imbalance in brackets" if replicas else None
    cell = "{hit_rate:.2%} ({imbalance:.2f})" if replicas else "{hit_rate:.2%}"
    for size in sizes:
        shown = (cell.format_map(results[size, policy]) for policy in policies)
        table.add_row(f"{size:,}", f"{size * block_size:,}", *shown)
    Console().print(table)
