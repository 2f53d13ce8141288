"""A real subscriber, on a socket file of the test's own."""

import gc
import json
import pickle
import socket
from array import array
from hashlib import sha256

import msgspec
import pytest
import zmq

from reprise import LLM, InvalidValue
from reprise.cache.chain import Chain
from reprise.cache.labels import Namespace, length_of
from reprise.engine.events.block_hashes import BlockHasher
from reprise.json_settings import parse_kv_events
from tests.adapters.training import write_adapter
from tests.server.harness import serving, wait_until
from tests.support import ask, greedy, tokens


class Subscriber:
    """It knows a block as the run of tokens that ends with it, and replays what it has missed."""

    def __init__(self, folder):
        self.live, self.replay = f"ipc://{folder}/live", f"ipc://{folder}/replay"
        self.settings = {"enable_kv_cache_events": True, "topic": "kv@pod@model"}
        self.settings |= {"endpoint": self.live, "replay_endpoint": self.replay}
        self.blocks, self.events, self.next = {}, [], 0

    def connect(self, kind, endpoint):
        socket = zmq.Context.instance().socket(kind)
        socket.rcvtimeo, socket.linger = 60_000, 0
        socket.connect(endpoint)
        return socket

    def listen(self):
        socket = self.connect(zmq.SUB, self.live)
        socket.subscribe(b"kv@")
        return socket

    def hear(self, topic, number, payload):
        assert topic == b"kv@pod@model"
        if int.from_bytes(number) > self.next:
            self.catch_up()
        if int.from_bytes(number) == self.next:
            self.next += 1
            seconds, events, rank = msgspec.msgpack.decode(payload)
            assert (type(seconds), rank) == (float, 0)
            for event in events:
                self.apply(event)

    def catch_up(self):
        with self.connect(zmq.DEALER, self.replay) as socket:
            socket.send_multipart([b"", self.next.to_bytes(8)])
            while (frames := socket.recv_multipart()) != [b"", b"", b"\xff" * 8, b""]:
                self.hear(*frames[1:])

    def apply(self, event):
        self.events.append(event)
        if event["type"] == "AllBlocksCleared":
            self.blocks.clear()
        elif event["type"] == "BlockRemoved":
            for name in event["block_hashes"]:
                del self.blocks[name]
        else:
            parent, size = event["parent_block_hash"], event["block_size"]
            start = self.blocks[parent] if parent else ()
            assert len(event["token_ids"]) == size * len(event["block_hashes"])
            for count, name in enumerate(event["block_hashes"], 1):
                self.blocks[name] = (*start, *event["token_ids"][: count * size])

    def keys(self):
        chains = (Chain(Namespace().root, run, 16) for run in self.blocks.values())
        return {chain.key(len(chain.tokens) // 16) for chain in chains}


@pytest.fixture
def subscriber(tmp_path_factory):
    return Subscriber(tmp_path_factory.mktemp("zmq"))


def whole_blocks(llm):
    labels = llm._engine.scheduler.pool.labels(None)
    return {sha256(label).digest() for label in labels if length_of(label) == 16}


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_a_subscriber_rebuilds_the_pool_also_after_a_gap(tiny_family, family, subscriber):
    def work(seeds):
        prompts = [tokens(40, seed % 3) + tokens(seed * 7 % 90, seed) for seed in seeds]
        ask(llm, prompts, greedy(30, n=2, temperature=1))

    def follow(socket):
        while subscriber.keys() != whole_blocks(llm):
            subscriber.hear(*socket.recv_multipart())

    model, blocks = tiny_family(family), 120 if family == "qwen3_5_text" else 30
    llm = LLM(model, num_gpu_blocks_override=blocks, kv_events_config=subscriber.settings)
    for first in (0, 100):
        work(range(first, first + 12))  # Nobody listens.
        with subscriber.listen() as socket:
            for seed in range(first + 12, first + 90):  # A subscription takes a moment.
                if work([seed]) or socket.poll(10):
                    break
            work(range(first + 90, first + 100))
            follow(socket)
            assert len(subscriber.blocks) > 15
            llm.reset_prefix_cache()
            follow(socket)
    kinds = {event["type"] for event in subscriber.events}
    assert kinds == {"BlockStored", "BlockRemoved", "AllBlocksCleared"}


def test_a_subscriber_that_never_reads_holds_nothing_up(tiny, subscriber):
    llm = LLM(tiny, num_gpu_blocks_override=64, kv_events_config=subscriber.settings | {"hwm": 1})
    with zmq.Context.instance().socket(zmq.SUB) as deaf:
        deaf.rcvhwm = 1
        deaf.subscribe(b"")
        deaf.connect(subscriber.live)
        for seed in range(300):  # More than a socket's buffers hold.
            ask(llm, [tokens(1000, seed)], greedy(1))
        wait_until(lambda: subscriber.catch_up() or subscriber.keys() == whole_blocks(llm))


def test_a_server_sends_vllms_hashes_and_no_salt(tiny, subscriber):
    flags = "--kv-events-config", json.dumps(subscriber.settings)
    with serving(tiny, *flags, "--prefix-caching-hash-algo", "sha256_cbor") as server:
        for salt in (None, "a", "a secret"):
            server.complete(list(range(20)), cache_salt=salt)
        wait_until(lambda: subscriber.catch_up() or len(subscriber.blocks) == 3)
        assert list(subscriber.blocks)[:2] == [2233398808101521225, 8795697326566810043]
        assert "secret" not in str(subscriber.events)
        assert server.http.get("/kv_event_sources").json()["0"]["endpoint"] == subscriber.live
        names = {sample.name.removeprefix("vllm:") for sample in server.samples()}
        assert names >= {"num_requests_waiting", "kv_cache_usage_perc", "lora_requests_info"}


@pytest.mark.parametrize("algorithm", ["sha256", "sha256_cbor", "xxhash", "xxhash_cbor"])
def test_tenants_and_salts_have_hashes_of_their_own(algorithm):
    scopes = Namespace(), Namespace("a"), Namespace("", "a"), Namespace("a", "a")
    assert len({BlockHasher(algorithm).first(array("I", range(16)), s) for s in scopes}) == 4


def test_an_engine_that_is_gone_frees_its_ports(tiny):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        live, replay = (f"tcp://127.0.0.1:{free.getsockname()[1]}" for free in (a, b))
    settings = {"enable_kv_cache_events": True, "bind": True}
    settings |= {"endpoint": live, "replay_endpoint": replay}
    first = LLM(tiny, kv_events_config=settings)
    with pytest.raises(InvalidValue, match="in use"):
        LLM(tiny, kv_events_config=settings)
    del first
    gc.collect()
    LLM(tiny, kv_events_config=settings)


def test_endpoints():
    default = parse_kv_events({"enable_kv_cache_events": True})
    assert (default.endpoint, default.bind) == ("tcp://127.0.0.1:5557", True)
    assert default.for_rank(2).endpoint == "tcp://127.0.0.1:5559"
    assert not parse_kv_events({"enable_kv_cache_events": True, "endpoint": "tcp://r:1"}).bind
    assert parse_kv_events({"endpoint": "tcp://*:1"}) is None


@pytest.mark.parametrize("bad", [{"hwm": 0}, {"topic": 1}, {"endpiont": ""}, {"endpoint": "x"}])
def test_a_bad_setting_is_named(tiny, bad):
    with pytest.raises(InvalidValue, match=next(iter(bad))):
        LLM(tiny, kv_events_config={"enable_kv_cache_events": True} | bad)


def test_an_adapters_blocks_carry_its_name_and_vllms_hashes(tiny, subscriber, tmp_path):
    adapter, prompt = write_adapter(tmp_path / "sql", tiny), tokens(33)
    llm = LLM(tiny, enable_lora=True, kv_events_config=subscriber.settings)
    llm.generate([prompt], greedy(1), use_tqdm=False, lora_request=adapter)
    wait_until(lambda: subscriber.catch_up() or subscriber.events)
    (event,) = subscriber.events
    hashes, digest = [], sha256(pickle.dumps("vllm-none-hash", 5))
    for block in (prompt[:16], prompt[16:32]):
        extras = (("lora", "sql", adapter.path),)
        digest = sha256(pickle.dumps((digest.digest(), tuple(block), extras), 5))
        hashes.append(int.from_bytes(digest.digest()[-8:]))
    assert (event["lora_name"], event["extra_keys"]) == ("sql", [["sql"]] * 2)
    assert event["block_hashes"] == hashes
