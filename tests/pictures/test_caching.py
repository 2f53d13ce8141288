"""The five laws with pictures, and that a picture is computed once."""

import json
import pickle
import shutil
from functools import partial

import pytest

from reprise import LLM, InvalidValue
from reprise.cache.labels import FIRST_PICTURE_ID, Namespace
from reprise.engine import features, illustrated
from reprise.engine.migration import migrate
from reprise.engine.request import RequestOptions
from reprise.fleet.wire import RemoteRequest
from reprise.pictures import reader
from reprise.text.chat.conversation import Conversation
from tests.engine.collect import collect
from tests.engine.test_kv_events import Subscriber
from tests.pictures.drawing import asking, drawn, saved
from tests.pictures.models import FEATURE, KINDS
from tests.support import answers, ask, greedy

PAGE, PHOTO = drawn(150, 83), drawn(40, 70, 1)
CHATS = [
    asking("Here is a page.", PAGE, "What is on it?"),
    asking("Here is a page.", PAGE, "Who wrote it?"),
    asking("Here is a page.", PHOTO, PAGE, "Which is larger?"),
    asking("Here is no picture at all."),
]
PARAMS = [greedy(12), greedy(12, temperature=0.9, seed=1, n=2), greedy(12), greedy(12)]
QUICK = "smolvlm", "gemma3", "qwen3-vl"
EACH_KIND = [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in KINDS]


def chat(llm, chats=CHATS, params=PARAMS, **options):
    return llm.chat(chats, params[: len(chats)], use_tqdm=False, **options)


def one_by_one(llm):
    return [chat(llm, [own], [params])[0] for own, params in zip(CHATS, PARAMS, strict=True)]


def request_for(llm, messages, params=PARAMS[0], **options):
    return llm._processor.chat(Conversation(messages), params, RequestOptions(**options))


@pytest.fixture
def load(seeing):
    return partial(LLM, seeing("smolvlm"), num_gpu_blocks_override=256)


@pytest.mark.parametrize("name", EACH_KIND)
def test_every_arrangement(seeing, name, monkeypatch, tmp_path):
    load = partial(LLM, seeing(name), kv_cache_memory_bytes="20M")
    cold = answers(alone := one_by_one(load(enable_prefix_caching=False)))
    for threads, chunk, block in ("1", 7, 16), ("3", 100, 48), ("2", 2048, 128):
        monkeypatch.setenv("REPRISE_CPU_THREADS", threads)
        llm = load(max_num_batched_tokens=chunk, block_size=block)
        together, again = chat(llm), one_by_one(llm)
        assert answers(together) == answers(again) == cold
        assert [r.num_cached_tokens + 1 for r in again] == [len(r.prompt_token_ids) for r in again]
        assert llm._engine.features.encoded == 2

    chat(load(cache_dir=tmp_path))
    restarted = one_by_one(load(cache_dir=tmp_path))
    assert answers(restarted) == cold
    assert restarted[0].num_cached_tokens >= len(alone[0].prompt_token_ids) - 17

    layout, longest = llm._engine.runner.layout, max(len(r.prompt_token_ids) for r in alone)
    states = -(-4 * layout.state * 128 // (16 * layout.whole))
    long = [greedy(90)] * 4
    # With drafts, one answer may end before the next needs room.
    blocks = longest // 16 + 8 + states
    tight = load(num_gpu_blocks_override=blocks, mm_processor_cache_gb=0, speculation=False)
    assert answers(chat(tight, params=long)) == answers(chat(llm, params=long))
    assert tight._engine.scheduler.preemptions


@pytest.mark.parametrize("name", ["qwen2.5-vl", "gemma3"])
def test_decoded_and_drafted_positions_equal_prefilled_ones(seeing, name, cheap_drafts):
    llm = LLM(seeing(name), speculative_config={"method": "ngram", "prompt_lookup_min": 1})
    (result,) = chat(llm, CHATS[:1], [greedy(30, allowed_token_ids=[40, 41, 42])])
    (decoded,), prompt = (
        result.outputs,
        llm.get_tokenizer().encode(
            result.prompt.replace("<start_of_image>", "\n\n<start_of_image>\n\n")
        ),
    )
    whole = {"prompt_token_ids": prompt + decoded.token_ids, "multi_modal_data": {"image": PAGE}}
    (scored,) = ask(LLM(seeing(name)), whole, greedy(1, prompt_logprobs=5))
    assert scored.prompt_logprobs[len(result.prompt_token_ids) :] == decoded.logprobs
    assert llm._engine.draft_counts.drafts


@pytest.mark.parametrize("lead", range(16))
def test_pictures_that_differ_in_a_pixel_share_nothing_past_their_start(load, lead):
    other, llm = PAGE.copy(), load()
    other.putpixel((149, 82), (255, 255, 255))
    chats = [asking("x" * (16 + lead), picture, "?") for picture in (PAGE, other)]
    start = 17 + lead
    assert start - 3 <= [chat(llm, [own])[0].num_cached_tokens for own in chats][1] <= start
    # A block that has any of a picture has 124 bits of its digest, or more.
    for block in range(3):
        ids = request_for(llm, chats[0]).chain.ids(16 * block, 16 * block + 16)
        assert sum(id_ >= FIRST_PICTURE_ID for id_ in ids) not in (1, 2, 3)


def test_a_first_id_that_is_the_same_by_chance_is_no_hit(load, monkeypatch):
    def colliding(digest, count, real=illustrated.picture_ids):
        return real(b"", min(count, 3)) + real(digest, count)[3:]

    monkeypatch.setattr(illustrated, "picture_ids", colliding)
    llm = load()
    hits = [chat(llm, [asking("ab", own, "?")])[0].num_cached_tokens for own in (PAGE, PHOTO)]
    assert hits == [0, 3]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_hit_never_ends_within_positions_that_attend_to_each_other(seeing, tmp_path, restarts):
    load = partial(LLM, seeing("gemma3"), num_gpu_blocks_override=64)
    llm, expected = load(cache_dir=tmp_path if restarts else None), chat(load(), CHATS[:1])
    request = request_for(llm, CHATS[0])
    list(llm._engine.run([request]))
    ((_, span, _),), keys = request.pictures, request.chain.keys(len(request.chain.tokens) // 16)
    assert span.start < 32 < 48 < span.stop
    for deleting in llm._engine.retention.drop("", dict(zip(keys[3:], keys[3:], strict=True))):
        assert deleting.result()
    again = chat(load(cache_dir=tmp_path) if restarts else llm, CHATS[:1])
    assert (again[0].num_cached_tokens, answers(again)) == (span.start, answers(expected))


def test_a_hit_costs_a_hash_and_a_moved_picture_no_tower(load, monkeypatch):
    llm = load()
    chat(llm, CHATS[:1])
    monkeypatch.setattr(reader, "identify", None)
    monkeypatch.setattr(features, "decode", None)
    hit, moved = chat(llm, [CHATS[1], asking("Another start.", PAGE, "?")])
    assert hit.num_cached_tokens > 40 > moved.num_cached_tokens
    assert llm._engine.features.encoded == 1


def test_the_same_pixels_hit_in_any_file(load):
    llm = load()
    files = PAGE, saved(PAGE, "WEBP", lossless=True), {"type": "image_pil", "image_pil": PAGE}
    results = [chat(llm, [asking(file, "?")])[0] for file in files]
    assert {own.num_cached_tokens for own in results[1:]} == {len(results[0].prompt_token_ids) - 1}


def test_features_stay_within_their_tenant_and_salt_and_go_with_a_reset(load):
    llm = load()

    def encodes(text, params=PARAMS[0], **namespace):
        before, own = llm._engine.features.encoded, Namespace(**namespace)
        request = request_for(llm, asking(text, PAGE, "?"), params, tenant=own.realm, namespace=own)
        list(llm._engine.run([request]))
        return llm._engine.features.encoded - before

    assert encodes("0", greedy(1, skip_writing_prefix_cache=True)) == 1
    assert [encodes("1"), encodes("2"), encodes("3", salt="s"), encodes("4", realm="b")] == [
        1,
        0,
        1,
        1,
    ]
    llm._engine.reset_prefix_cache("b")
    assert [encodes("5"), encodes("6", realm="b")] == [0, 1]


def test_the_cache_of_features_is_bounded(load):
    llm = load(mm_processor_cache_gb=25_000 / 2**30)
    chat(llm, [asking(*(drawn(150, 83, seed) for seed in range(9)), "?")])
    kept = llm._engine.features._kept.values()
    assert 12_500 < sum(own.nbytes for own in kept) <= 25_000


def test_a_stream_goes_on_while_the_tower_runs_and_an_abort_ends_it(load, monkeypatch):
    monkeypatch.setattr(features, "_TURN_SECONDS", 1e-4)
    llm = load()
    engine, stream, seeing = (
        llm._engine,
        request_for(llm, CHATS[3], greedy(900)),
        request_for(llm, CHATS[0]),
    )
    engine.submit(stream)
    engine.submit(seeing)
    for _ in range(8):
        assert [delta.request_id for delta in engine.step()] == [stream.id]
    assert engine.features._job
    engine.abort(seeing)
    assert (engine.features._job, engine.features.encoded) == (None, 0)


def test_a_request_goes_on_where_another_replica_left_it(seeing):
    first, second = (LLM(seeing("qwen3-vl")) for _ in range(2))
    request = request_for(first, CHATS[2], greedy(12, temperature=1))
    deltas = list(first._engine.run([request]))
    (so_far,), (whole,) = collect([request], deltas[:5]), collect([request], deltas)
    moved = pickle.loads(pickle.dumps(RemoteRequest.of(request, so_far))).request(second._processor)
    assert moved.chain.ids() == request.chain.ids()
    replayed = [delta.token for delta in second._engine.run([moved])]
    assert replayed == whole.outputs[0].token_ids


def test_kv_events_tell_pictures_apart(load, tmp_path_factory):
    subscriber = Subscriber(tmp_path_factory.mktemp("zmq"))
    llm = load(kv_events_config=subscriber.settings)
    chat(llm, [asking("x" * 20, drawn(150, 83, seed), "?") for seed in range(2)], [greedy(1)] * 2)
    while len(subscriber.blocks) < 7:
        subscriber.catch_up()
    keys = [key for event in subscriber.events for key in event.get("extra_keys", ()) if key]
    assert len(keys) == len({own for (own,) in keys}) == 6
    assert max(map(max, subscriber.blocks.values())) < 300
    assert FEATURE in max(subscriber.blocks.values(), key=len)


def test_a_migration_keeps_the_text_before_a_picture_and_says_what_is_gone(load, tmp_path, caplog):
    question = [asking("x" * 35, PAGE, "?")]
    chat(load(cache_dir=tmp_path), question)
    llm = load(cache_dir=tmp_path, dtype="float32")
    migrate(llm._processor, llm._engine, iter)
    assert "4 blocks are gone, since they come from a picture" in caplog.text
    assert chat(load(cache_dir=tmp_path, dtype="float32"), question)[0].num_cached_tokens == 32


def test_generate_takes_multi_modal_data_as_in_vllm(load):
    llm = load()
    (expected,) = chat(llm, CHATS[2:3])
    prompt = {"prompt": expected.prompt, "multi_modal_data": {"image": [PHOTO, PAGE]}}
    assert expected.prompt.count("<image>") == 2
    assert answers(ask(llm, prompt, PARAMS[0])) == answers([expected])
    with pytest.raises(InvalidValue, match="<image> 2 times, for 1 pictures"):
        ask(llm, prompt | {"multi_modal_data": {"image": PAGE}})
    with pytest.raises(InvalidValue, match="must be"):
        ask(llm, prompt | {"multi_modal_data": {"video": PAGE}})


def test_a_placeholder_or_a_mark_in_a_message_is_text(load):
    llm, forged = load(), "\ufdd0" + "0" * 64 + "\ufdd1"
    plain, spelled = chat(llm, [asking("a", PAGE, "b"), asking("<image>", PAGE, forged)])
    assert spelled.prompt == f"<|user|><image><image>{forged}<|end|><|assistant|>"
    assert spelled.prompt_token_ids.count(FEATURE) == plain.prompt_token_ids.count(FEATURE) + 1


@pytest.mark.parametrize(
    "off", [{"language_model_only": True}, {"limit_mm_per_prompt": {"image": 0}}]
)
def test_without_its_tower_a_model_gets_a_note_and_gives_the_same_text(load, off):
    blind = chat(load(**off))
    assert "An image was here" in blind[0].prompt
    assert answers(blind[3:]) == answers(chat(load())[3:])


def test_a_template_that_takes_only_parts_or_knows_no_pictures(load):
    shown = "{{ p.text or ('<image>' if p.type) }}"
    only_parts = (
        "{% for m in messages %}{% for p in m.content %}" + shown + "{% endfor %}{% endfor %}."
    )
    only_text = "{% for m in messages %}{{ m.content + '' }}{% endfor %}."
    for template in only_parts, only_text:
        seen, said = chat(
            load(), [CHATS[0], [{"role": "user", "content": "Hi"}]], chat_template=template
        )
        assert (seen.prompt, said.prompt) == ("Here is a page.<image>What is on it?.", "Hi.")


def test_a_picture_that_the_tower_fails_on_fails_alone(load, monkeypatch):
    def short_of_memory(source, real=features.decode):
        if (image := real(source)).size == PAGE.size:
            raise MemoryError
        return image

    llm, good = load(), asking(PHOTO, "?")
    monkeypatch.setattr(features, "decode", short_of_memory)
    requests = [request_for(llm, own) for own in (CHATS[0], asking(PAGE, PAGE, "?"), good)]
    deltas = []
    for request in requests:
        llm._engine.submit(request)
    while llm._engine.has_work:
        deltas += llm._engine.step()
    assert [delta.request_id for delta in deltas if delta.error] == [r.id for r in requests[:2]]
    expected = chat(load(), [good])[0].outputs[0].token_ids
    assert [delta.token for delta in deltas if not delta.error] == expected
    assert not llm._engine.scheduler.pool.in_use


def test_a_two_way_picture_hits_whatever_picture_comes_right_after_it(seeing):
    load = partial(LLM, seeing("gemma4-two-way"), num_gpu_blocks_override=64)
    llm, cold = load(max_num_batched_tokens=7), load(enable_prefix_caching=False)
    end = request_for(llm, asking(PAGE, "?")).pictures[0].span.stop
    for short in 1, 2, 3:  # The second picture starts so far before a block's end.
        lead = "x" * ((-end - short) % 16)
        chats = [asking(lead, PAGE, own, "?") for own in (PHOTO, drawn(9, 9))]
        _, second = [chat(llm, [own]) for own in chats]
        assert second[0].num_cached_tokens == len(lead) + end - 1
        assert answers(second) == answers(chat(cold, chats[1:]))


def test_a_model_whose_tower_cannot_be_read_still_reads_text(seeing, tmp_path, caplog):
    folder = shutil.copytree(seeing("smolvlm"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["intermediate_size"] += 1
    (folder / "config.json").write_text(json.dumps(config))
    (blind,) = chat(LLM(folder, num_gpu_blocks_override=64), CHATS[:1])
    assert "An image was here" in blind.prompt
    assert "mlp.fc1.weight" in caplog.text


def test_a_recurrent_model_resumes_after_a_picture_for_the_second_question(seeing):
    load = partial(LLM, seeing("qwen3.5"), kv_cache_memory_bytes="20M")
    llm = load()
    _, second = [chat(llm, [own]) for own in CHATS[:2]]
    assert second[0].num_cached_tokens == request_for(llm, CHATS[1]).pictures[0].span.stop
    assert answers(second) == answers(chat(load(), CHATS[1:2]))


def test_turns_with_pictures_are_dropped_a_quarter_of_the_context_at_a_time(seeing):
    processor = LLM(seeing("qwen3-vl"), max_model_len=2000)._processor
    reply = {"role": "assistant", "content": "Yes."}
    turns = [own for seed in range(11) for own in (*asking(drawn(150, 83, seed), "?"), reply)]
    chatting = Conversation(turns[:-1], may_drop_turns=True)
    # Three pictures of 180 positions make a quarter. The third stays, as its reply does.
    assert len(processor.chat(chatting, greedy(5), RequestOptions()).pictures) == 9
