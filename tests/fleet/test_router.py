import json
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprise import InvalidValue
from reprise.cache.chain import Chain
from reprise.cache.labels import Namespace
from reprise.cache.pool import BlockPool
from reprise.cli.simulate import simulate as command
from reprise.fleet.block_reports import BlockReporter
from reprise.fleet.router import Member, Router, block_hashes
from reprise.fleet.simulation import replay_fleet
from reprise.insight.replay.loop import Replayer
from reprise.insight.replay.trace import hit_tokens, read_trace
from tests.insight.traces import chats, simulate
from tests.support import tokens

SIZE = 16


class Fleet:
    """Replicas that never evict."""

    def __init__(self, count=2, routing="cache-aware"):
        self.router = Router(routing, SIZE)
        self.members = {str(number): Member() for number in range(count)}

    def send(self, prompt, salt=None):
        self.hashes = block_hashes(Chain(Namespace("", salt).root, prompt, SIZE))
        return self.router.route(self.hashes, len(prompt), self.members)

    def ask(self, prompt, salt=None):
        ticket = self.send(prompt, salt)
        ticket.on_finish()
        self.members[ticket.name].update((hash_, True) for hash_ in self.hashes)
        ticket.on_report()
        return ticket.name


def test_a_request_only_just_routed_draws_its_like():
    fleet = Fleet(8)
    assert len({fleet.send(tokens(2000) + tokens(30, seed)).name for seed in range(8)}) == 1


def test_a_short_system_prompt_steers_nothing():
    fleet = Fleet(4)
    names = [fleet.ask(tokens(100) + tokens(900, seed)) for seed in range(1, 9)]
    assert set(Counter(names).values()) == {2}


@pytest.mark.parametrize("how", ["in turn", "at once"])
@pytest.mark.parametrize("count", [2, 4, 8])
def test_a_hot_prefix_spreads(how, count):
    fleet = Fleet(count)
    ask = fleet.ask if how == "in turn" else lambda prompt: fleet.send(prompt).name
    names = Counter(ask(tokens(4000) + tokens(20, seed)) for seed in range(32 * count))
    assert max(names.values()) <= 1.6 * 32


def test_one_long_conversation_is_not_a_hot_prefix():
    fleet = Fleet(4)
    assert len({fleet.ask(tokens(50 * turn)) for turn in range(1, 200)}) == 1


def test_a_long_queue_outweighs_a_match():
    fleet = Fleet()
    home = fleet.ask(tokens(200))
    fleet.members[home].queued = 100_000
    assert fleet.ask(tokens(220)) != home


def test_another_salt_or_an_eviction_is_no_match():
    fleet = Fleet()
    home = fleet.ask(tokens(500))
    held = fleet.hashes
    assert fleet.ask(tokens(500), salt="other") != home
    assert fleet.ask(tokens(500)) == home
    fleet.members[home].update((hash_, False) for hash_ in held[3:])
    assert fleet.ask(tokens(500)) != home


def test_the_other_routings_ignore_the_cache():
    turns, loads = Fleet(3, "round-robin"), Fleet(2, "least-loaded")
    assert [turns.ask(tokens(500)) for _ in range(4)] == ["0", "1", "2", "0"]
    busy = loads.send(tokens(500)).name
    assert busy not in {loads.ask(tokens(500)) for _ in range(3)}


@given(st.lists(st.none() | st.lists(st.integers(0, 2), min_size=1, max_size=6), max_size=60))
def test_the_index_is_the_pool_however_seldom_it_is_polled(script):
    """None is a poll."""
    pool, feed, member, seen = BlockPool(8), BlockReporter(8, 1), Member(), {}
    pool.changes = []
    for prompt in [*script, None]:
        if prompt:
            chain = Chain(Namespace().root, prompt, 1)
            Replayer(pool).run(chain)
            feed.on_cache_changed(pool.take_changes())
            seen[tuple(prompt)] = chain
            continue
        feed.since(member.cursor).apply(member)
        assert len(member.held) == pool.cached
        for chain in seen.values():
            assert (
                member.matched(block_hashes(chain)) == pool.match(chain, len(chain.tokens)).tokens
            )


def test_tickets_leave_nothing_behind():
    fleet = Fleet()
    for ticket in [fleet.send(tokens(100) + tokens(100, seed % 5)) for seed in range(50)]:
        ticket.on_finish()
        ticket.on_report()
    assert [(m.promised, m.queued, m.running) for m in fleet.members.values()] == [({}, 0, 0)] * 2


@pytest.fixture
def path(tmp_path):
    rng, now, lines = random.Random(0), 0, []
    for request in chats(1500):
        now += rng.expovariate(1 / 500)
        lines.append(json.dumps(request | {"timestamp": now, "output_length": 100}))
    (tmp_path / "t.jsonl").write_text("\n".join(lines))
    return tmp_path / "t.jsonl"


def test_routing_wins_back_what_round_robin_loses(path):
    trace = read_trace(path, 512)
    pooled = hit_tokens(trace, 800, "lru")
    assert replay_fleet(trace, 800, "lru", 1, "cache-aware") == (pooled, 1)
    aware, blind = (replay_fleet(trace, 800, "lru", 8, r) for r in ("cache-aware", "round-robin"))
    assert aware.hit_tokens > 0.9 * pooled > 2 * blind.hit_tokens
    assert aware.imbalance < 1.25


def test_the_command(path):
    result = json.loads(simulate(path, "--capacity-blocks=800", "--replicas=4", "--json"))
    outcome = replay_fleet(read_trace(path, 512), 800, result["eviction_policy"], 4, "cache-aware")
    assert (result["hit_tokens"], result["imbalance"]) == outcome
    assert "Imbalance" in simulate(path, "--replicas=4", "--routing=least-loaded")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"capacity_blocks": -1, "replicas": 2}, "capacity_blocks"),
        ({"capacity_blocks": 3, "replicas": 4}, "replicas"),
        ({"routing": "round-robin"}, "needs --replicas"),
    ],
)
def test_the_command_names_a_bad_flag(path, flags, named):
    with pytest.raises(InvalidValue, match=named):
        command(path, **flags)


def test_a_request_goes_where_its_adapter_is_unless_that_replica_is_swamped():
    router, members = Router("cache-aware", 16), {"a": Member(), "b": Member()}
    members["b"].adapters = frozenset({"sql"})
    names = [router.route([], 0, members, adapter="sql").name for _ in range(12)]
    assert (names[:8], "a" in names[8:]) == (["b"] * 8, True)
