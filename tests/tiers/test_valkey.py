import signal

import pytest

from reprise import LLM, InvalidValue
from reprise.cache.chain import Chain
from reprise.cache.labels import Namespace
from reprise.server.cache_api.inventory import Inventory, prefix_id
from reprise.tiers import persistent as tiers
from tests.support import ask, tokens
from tests.tiers.checks import WHOLE, P, counts, reused


def test_running_replicas_reuse_each_others_work_and_it_reaches_their_disks(tiny, store, tmp_path):
    one = LLM(tiny, cache_url=store.url.replace("valkey:", "redis:"))
    other = LLM(tiny, cache_url=store.url, cache_dir=tmp_path / "cache")
    assert (reused(one, tiny), reused(other, tiny)) == (0, WHOLE)
    assert other._engine.counts.restored == {"valkey": WHOLE}
    assert reused(LLM(tiny, cache_dir=tmp_path / "cache"), tiny) == WHOLE


def test_round_trips_are_batched(tiny, store):
    prompt = tokens(1000)
    ask(LLM(tiny, cache_url=store.url), [prompt])
    store.client.config_resetstat()
    assert reused(LLM(tiny, cache_url=store.url), tiny, prompt) == 992
    assert store.client.info("stats")["total_reads_processed"] < 992 / 16 / 2


def test_a_damaged_entry_is_a_counted_miss(tiny, store):
    ask(LLM(tiny, cache_url=store.url), [P])
    for name in store.client.scan_iter():
        store.client.setrange(name, 500, b"damage")
    llm = LLM(tiny, cache_url=store.url)
    assert (reused(llm, tiny), counts(llm).damaged) == (0, 1)
    assert reused(LLM(tiny, cache_url=store.url), tiny) == WHOLE


def test_a_store_that_is_killed_and_comes_back(tiny, store, monkeypatch):
    monkeypatch.setattr(tiers, "BACKOFF_SECONDS", 0)
    llm = LLM(tiny, cache_url=store.url)
    ask(llm, [[5] * 20])
    store.kill()
    assert reused(llm, tiny) == 0
    assert counts(llm).errors
    assert not llm.reset_prefix_cache()
    store.start()
    assert (reused(llm, tiny), reused(LLM(tiny, cache_url=store.url), tiny)) == (0, WHOLE)


def test_a_store_that_hangs_is_waited_for_once(tiny, store, monkeypatch):
    monkeypatch.setattr(tiers, "BACKOFF_SECONDS", 1000)
    ask(LLM(tiny, cache_url=store.url), [P])
    llm = LLM(tiny, cache_url=store.url)
    store.process.send_signal(signal.SIGSTOP)
    assert [reused(llm, tiny, tokens(200, seed)) for seed in range(5)] == [0] * 5
    assert counts(llm).errors == len(["a read", "a write"])


def test_a_full_store_still_hits(tiny, store):
    ask(LLM(tiny, cache_url=store.url), [P])
    store.client.config_set("maxmemory", 1)
    llm = LLM(tiny, cache_url=store.url)
    assert (reused(llm, tiny, tokens(50, 1)), reused(llm, tiny)) == (0, WHOLE)
    assert counts(llm).errors


def test_a_drop_reaches_what_only_valkey_holds(tiny, store):
    ask(LLM(tiny, cache_url=store.url), [P])
    engine = LLM(tiny, cache_url=store.url)._engine
    inventory = Inventory(engine, "", "")
    assert [(p["tokens"], p["tiers"]) for p in inventory.listing()["prefixes"]] == [
        (WHOLE, ["valkey"])
    ]
    start = prefix_id(Chain(Namespace().root, P, 16).key(2))
    assert all(done.result() for done in engine.retention.drop("", inventory.branch(start)))
    assert store.client.dbsize() == 0


@pytest.mark.parametrize(
    "url", ["http://:secret@127.0.0.1", "redis://:secret@127.0.0.1:1?tiemout=5"]
)
def test_a_bad_url_is_refused_without_being_repeated(tiny, url):
    with pytest.raises(InvalidValue, match="valkey://") as refusal:
        LLM(tiny, cache_url=url)
    assert "secret" not in str(refusal.value)


def test_a_store_that_is_down_at_the_start_is_named(tiny, store, caplog):
    store.kill()
    LLM(tiny, cache_url=store.url)
    assert "--cache-url does not answer" in caplog.text
