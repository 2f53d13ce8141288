"""Pins in a cache folder, through floods, damage, restarts and migrations."""

import sqlite3
import time
from contextlib import closing

import pytest

from reprise import LLM
from reprise.cache.chain import Chain
from reprise.cache.labels import Namespace
from reprise.cache.pins import Pin
from reprise.engine.migration import migrate
from reprise.engine.request import RequestOptions
from tests.support import ask, greedy, tokens
from tests.tiers.checks import WHOLE, P, reused


@pytest.fixture
def start(tiny, tmp_path):
    return lambda **options: LLM(tiny, cache_dir=tmp_path, cache_dir_size="800K", **options)


def pin(llm, prompt):
    chain = Chain(Namespace().root, prompt, 16)
    placed = llm._engine.retention.pin(Pin("", "", chain, time.time() + 3600, explicit=True))
    ask(llm, [prompt], greedy(1))
    return placed


def flood(llm):
    for seed in range(1, 5):
        ask(llm, [tokens(1000, seed)], greedy(1))


def unpin_all(llm):
    llm._engine.retention.unpin(llm._engine.retention.pins.of())
    llm._engine.tiers.flush()


@pytest.mark.parametrize("damage", ["expires = 9e999", "tenant = NULL", "realm = x''", "label = 7"])
def test_a_damaged_pin_is_dropped_alone(start, tiny, tmp_path, damage):
    pin(llm := start(), P)
    llm._engine.tiers.flush()
    with closing(sqlite3.connect(tmp_path / "blocks-1.sqlite")) as db, db:
        assert db.execute(f"UPDATE pins SET {damage}").rowcount
    llm = start()
    assert llm._engine.retention.pins.of() == []
    assert reused(llm, tiny) == WHOLE


def test_unpinning_frees_only_what_no_other_pin_holds(start, tiny):
    llm = start()
    pin(llm, P[:64])
    llm._engine.retention.unpin([pin(llm, P[:WHOLE])])
    flood(llm)
    assert reused(start(), tiny) == 64


def test_blocks_that_are_written_again_are_pinned_again(start, tiny, tmp_path):
    pin(start(), P[:WHOLE])
    with closing(sqlite3.connect(tmp_path / "blocks-1.sqlite")) as db, db:
        db.execute("UPDATE payloads SET sealed = x'00' WHERE id = 3")
    llm = start()
    assert reused(llm, tiny) == 32
    flood(llm)
    assert reused(start(), tiny) == WHOLE


@pytest.mark.parametrize("options", [{"block_size": 32}, {"num_gpu_blocks_override": 4}])
def test_a_pin_can_be_removed_under_other_settings(start, options):
    pin(start(), P[:48])
    unpin_all(start(**options))
    assert start()._engine.retention.pins.of() == []


def test_a_folder_with_no_room_for_a_copy_migrates_whole_for_every_key(start):
    old, prompts = start(), {"": tokens(800), "bob": tokens(480, 1)}
    pin(old, prompts[""])

    def cached(llm, key):
        options = RequestOptions(tenant=key, namespace=Namespace(key))
        request = llm._processor.request([*prompts[key], 5], greedy(1), options)
        (delta,) = llm._engine.run([request])
        return delta.prefill.cached_tokens

    cached(old, "bob")
    new = start(block_size=32)
    assert migrate(new._processor, new._engine, iter) == 800 + 480
    assert [cached(start(block_size=32), key) for key in prompts] == [800, 480]
