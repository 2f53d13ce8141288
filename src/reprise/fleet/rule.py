"""Which replica gets a request. A pure function, for the gateway and the simulator alike."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Routing = Literal["cache-aware", "round-robin", "least-loaded"]

# Computing a token costs more than waiting for one, since it also delays the requests behind.
MISS_COST = 16
# A request that is being answered slows the others, about as much as this many queued tokens.
RUNNING_COST = 32
# A shorter match is a common system prompt, which must not decide where a conversation lives.
LEAST_MATCH = 0.2
# A prefix is hot if this many recent requests diverge at its end. Another replica then computes it
# too, whenever its best replica has this many times its share of the recent requests.
HOT_CROWD = 16
HOT_SHARE = 1.5


class ReplicaLoad(NamedTuple):
    """A replica, as one request sees it."""

    matched: int  # Tokens of the prompt that it can reuse, or is about to.
    queued: int  # Tokens of other prompts that it has yet to compute.
    running: int  # Requests that it has not finished.
    recent: int  # How many of the fleet's recent requests it got.
    chosen: int  # When it last got one.


def choose(routing: Routing, prompt: int, crowd: int, loads: Sequence[ReplicaLoad]) -> int:
    """Returns an index. `crowd` counts the recent requests whose match ended where this does."""

    def cost(load: ReplicaLoad) -> tuple[int, int]:
        if routing == "round-robin":
            return 0, load.chosen
        if routing == "least-loaded":
            return load.running, load.chosen
        matched = load.matched if load.matched >= LEAST_MATCH * prompt else 0
        backlog = load.queued + RUNNING_COST * load.running
        return MISS_COST * (prompt - matched) + backlog, load.chosen

    best = min(loads, key=cost)
    share = sum(load.recent for load in loads) / len(loads)
    if routing == "cache-aware" and crowd >= HOT_CROWD and best.recent > HOT_SHARE * share:
        best = min((load for load in loads if load.recent <= share), key=cost)
    return loads.index(best)
