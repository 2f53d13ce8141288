"""The gateway's match for a replica of a hybrid model is how far that can resume."""

import random

import pytest

from reprise import SamplingParams
from reprise.cache.chain import Chain
from reprise.cache.labels import Namespace
from reprise.cache.layout import Layout
from reprise.config import EngineConfig
from reprise.engine.loader import load
from reprise.engine.request import RequestOptions
from reprise.fleet.block_reports import BlockReporter
from reprise.fleet.router import Member, Router, block_hashes
from tests.support import tokens

SIZE = 16


class Watched:
    """A real engine, and what a gateway has learnt of it."""

    def __init__(self, model, blocks):
        self.processor, self.engine = load(str(model), EngineConfig(num_gpu_blocks_override=blocks))
        self.pool, self.member = self.engine.scheduler.pool, Member()
        self.router = Router("cache-aware", SIZE, self.engine.runner.layout)
        self._reporter = BlockReporter(blocks, SIZE)
        self.engine.follow_changes(self._reporter)

    def request(self, prompt, answer=1):
        return self.processor.request(
            prompt, SamplingParams(max_tokens=answer, seed=0), RequestOptions()
        )

    def poll(self):
        self._reporter.since(self.member.cursor).apply(self.member)


@pytest.mark.parametrize(
    ("family", "blocks"), [("gemma3_text", 24), ("mistral", 24), ("qwen3_5_text", 90)]
)
def test_the_match_is_the_hit_to_the_block(tiny_family, family, blocks):
    replica, draw, short = Watched(tiny_family(family), blocks), random.Random(0), 0
    for _ in range(80):
        start = tokens(SIZE * draw.randint(1, 14), draw.randrange(3))
        request = replica.request(start + tokens(draw.randint(20, 90), draw.random()), 5)
        hashes, hit = block_hashes(request.chain), replica.pool.match(request.chain, len(start))
        matched = replica.router.matched(hashes, replica.member)
        # A flag does not tell where in the next block the state is.
        unsure = (
            replica.pool.layout.state and replica.pool._states._after[request.chain.key(matched)]
        )
        assert matched == hit.tokens // SIZE or (unsure and matched > hit.tokens // SIZE)
        short += matched < replica.member.matched(hashes)
        list(replica.engine.run([request]))
        replica.poll()
    assert short > 3
    replica.engine.reset_prefix_cache()
    replica.poll()
    assert replica.member.held == set()


def test_usage_is_a_share_though_more_blocks_run_than_fit_whole(tiny_family):
    replica = Watched(tiny_family("gemma3_text"), 40)
    requests = [replica.request(tokens(330, seed), 20) for seed in range(3)]
    seen = [(replica.pool.in_use, replica.pool.usage) for _ in replica.engine.run(requests)]
    assert max(blocks for blocks, _ in seen) > 40
    assert all(0 < usage <= 1 for _, usage in seen[:-1])
    assert replica.pool.usage == 0


def hashes(prompt):
    return block_hashes(Chain(Namespace().root, prompt, SIZE))


def test_a_prompt_promises_every_fork_until_it_answers_and_then_its_resume_points():
    router, member = Router("cache-aware", SIZE, Layout(100, state=1000)), Member()
    fork = hashes(tokens(320) + tokens(100, 1))
    ticket = router.route(hashes(tokens(500)), 500, {"a": member}, resume_points=[100, 499])
    assert router.matched(fork, member) == 320 // SIZE
    ticket.on_first_token()
    assert router.matched(fork, member) == 100 // SIZE
    ticket.on_finish()
    ticket.on_report()
    assert member.promised == {}


def test_a_state_outweighs_more_blocks_without_one(tiny_family):
    longer, resumable = (Watched(tiny_family("qwen3_5_text"), 200) for _ in range(2))
    for replica, prompt in (longer, tokens(600)), (resumable, tokens(200)):
        list(replica.engine.run([replica.request(prompt)]))
        replica.poll()
    members = {"longer": longer.member, "resumable": resumable.member}
    assert (
        longer.router.route(hashes(tokens(400) + tokens(50, 1)), 450, members).name == "resumable"
    )
