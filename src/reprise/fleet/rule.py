"""Which replica gets a request. A pure function, for the gateway and the simulator alike."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Routing = Literal["cache-aware", "round-robin", "least-loaded"]

# Computing a token costs more than waiting for one, since it also delays the requests behind.
MISS_COST = 16
# A request that is being answered slows the others, about as much as this many queued tokens.
RUNNING_COST = 32
# A replica that lacks a request's adapter must load it, and may first wait for a free slot.
ADAPTER_COST = 8 * RUNNING_COST
# A shorter match is a common system prompt, which must not decide where a conversation lives.
LEAST_MATCH = 0.2
# A prefix is hot if this many recent requests diverge at its end. Another replica then computes it
# too, whenever its best replica has this many times its share of the recent requests.
HOT_REQUESTS = 16
HOT_SHARE = 1.5


@dataclass(eq=False, kw_only=True)
class ReplicaLoad:
    queued: int = 0  # Tokens of prompts that it has yet to compute.
    running: int = 0  # Requests that it has not finished.
    recent: int = 0  # How many of the fleet's recent requests it got.
    chosen: int = 0  # When it last got one.
    adapters: frozenset[str] = frozenset()  # Those that it has on its device, or is about to.


def choose(
    routing: Routing,
    prompt: int,
    hits: dict[str, int],
    loads: Mapping[str, ReplicaLoad],
    hot: bool,
    adapter: str | None = None,
) -> str:
    """`hits` has the tokens of the prompt that each replica can reuse, or is about to."""

    def cost(name: str) -> tuple[int, int]:
        load = loads[name]
        if routing == "round-robin":
            return 0, load.chosen
        if routing == "least-loaded":
            return load.running, load.chosen
        hit = hits[name] if hits[name] >= LEAST_MATCH * prompt else 0
        backlog = load.queued + RUNNING_COST * load.running
        backlog += ADAPTER_COST * (adapter is not None and adapter not in load.adapters)
        return MISS_COST * (prompt - hit) + backlog, load.chosen

    best = min(loads, key=cost)
    share = sum(load.recent for load in loads.values()) / len(loads)
    if routing == "cache-aware" and hot and loads[best].recent > HOT_SHARE * share:
        return min((name for name, load in loads.items() if load.recent <= share), key=cost)
    return best
