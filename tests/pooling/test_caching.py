"""A result is the same however it comes about, and is computed once."""

import json
import random
import sqlite3
from contextlib import closing

import pytest

from reprise import LLM, InvalidValue, ModelError, SamplingParams
from reprise.models.hub import locate
from reprise.pooling.job import Job, Pair, Rules
from reprise.pooling.pooler import Work
from tests.pooling.texts import EMBEDDER, LONG, PASSAGES, QUERY
from tests.support import altered

CUT = {"truncate_prompt_tokens": -1}


def embed(llm, texts, **options):
    return llm.embed(texts, use_tqdm=False, **options)


def outputs(results):
    return [result.outputs for result in results]


def are_cached(results):
    return [result.num_cached_tokens == len(result.prompt_token_ids) for result in results]


def test_a_vector_is_the_same_bits_alone_and_in_any_batch(instruction_set, monkeypatch):
    rng, words = random.Random(0), LONG.split()
    texts = [" ".join(words[n : n + rng.randrange(1, 150)]) for n in range(14)]
    together = embed(LLM(EMBEDDER), texts)
    monkeypatch.setenv("REPRISE_CPU_THREADS", "1")
    lone = LLM(EMBEDDER)
    assert [embed(lone, text)[0].outputs for text in texts[::-1]] == outputs(together)[::-1]


def test_indexing_again_costs_only_what_changed(embedder, tmp_path):
    first = embed(LLM(EMBEDDER, cache_dir=tmp_path), [*PASSAGES, PASSAGES[0]])
    assert are_cached(first) == [False] * len(PASSAGES) + [True]
    llm, changed = LLM(EMBEDDER, cache_dir=tmp_path), ["Something new.", *PASSAGES]
    again, expected = embed(llm, changed), embed(embedder, changed)
    assert are_cached(again) == [False] + [True] * len(PASSAGES)
    assert outputs(again) == outputs(expected)
    assert [own.prompt_token_ids for own in again] == [own.prompt_token_ids for own in expected]
    assert not any(are_cached(embed(llm, changed, cache_salt="other")))
    assert not any(are_cached(embed(LLM(EMBEDDER, cache_dir=tmp_path, dtype="float32"), changed)))
    assert llm.reset_prefix_cache()
    assert not any(are_cached(embed(llm, changed)))


def test_the_same_tokens_hit_under_any_rules_and_in_a_burst():
    llm = LLM(EMBEDDER)
    (first,) = embed(llm, "A short text.")
    assert are_cached(embed(llm, ["a SHORT text.", first.prompt_token_ids], **CUT)) == [True] * 2
    burst = [Work(llm._pooling, Job(["Something new."])) for _ in range(2)]
    for work in burst:
        work.compute(*work.chunks())
    assert [work.results()[0].cached_tokens for work in burst] == [0, 5]


def test_the_least_recently_used_results_go_first():
    llm, texts = LLM(EMBEDDER, pooling_cache_size=4000), ["one", "two", "three"]
    hits = [are_cached(embed(llm, texts[n]))[0] for n in (0, 1, 0, 2, 0, 1)]
    assert hits == [False, False, True, False, True, False]


@pytest.mark.parametrize("damage", ["a row", "the file"])
def test_damage_is_a_miss(embedder, tmp_path, damage):
    embed(llm := LLM(EMBEDDER, cache_dir=tmp_path), PASSAGES)
    path = tmp_path / "vectors-1.sqlite"
    if damage == "the file":
        path.write_bytes(b"nonsense" * 9000)
    else:
        with closing(sqlite3.connect(path)) as db, db:
            db.execute("UPDATE results SET sealed = (SELECT sealed FROM results WHERE rowid = 1)")
    after = embed(llm, PASSAGES)
    assert outputs(after) == outputs(embed(embedder, PASSAGES))
    assert are_cached(after)[1:] == [False] * (len(PASSAGES) - 1)
    assert all(are_cached(embed(llm, PASSAGES)))


def test_a_decoders_instruction_and_query_hit_and_change_nothing(decoder):
    llm, documents = LLM(decoder("judge")), PASSAGES[:3]
    options = {"use_tqdm": False, "instruction": "Find the figure"}
    first, *later = [llm.score(QUERY, text, **options)[0] for text in documents]
    start = llm.get_tokenizer().decode(later[0].prompt_token_ids[: later[0].num_cached_tokens])
    assert start.endswith(f"Task: Find the figure\nQuery: {QUERY}\nDocument:")
    cold = LLM(decoder("judge"), enable_prefix_caching=False)
    assert outputs([first, *later]) == outputs(cold.score(QUERY, documents, **options))


def test_a_judge_still_generates_and_takes_vllms_overrides(decoder):
    llm = LLM(decoder("judge"))
    (scored,) = llm.score(QUERY, PASSAGES[0], use_tqdm=False)
    (generated,) = llm.generate(
        [scored.prompt_token_ids], SamplingParams(max_tokens=1), use_tqdm=False
    )
    assert generated.num_cached_tokens == len(scored.prompt_token_ids) - 1
    overrides = {"architectures": ["Qwen3ForSequenceClassification"]}
    overrides |= {"classifier_from_token": ["no", "yes"], "is_original_qwen3_reranker": True}
    older = LLM(decoder("judge").parent / "plain", task="score", hf_overrides=overrides)
    assert older.score(QUERY, PASSAGES[0], use_tqdm=False)[0].outputs == scored.outputs


def test_a_long_text_is_refused_or_cut_as_asked(embedder, reranker, decoder):
    with pytest.raises(InvalidValue, match=r"length is 256 tokens. However, prompts\[1\] has"):
        embed(embedder, ["short", LONG])
    whole = embedder.get_tokenizer().encode(LONG)
    (start,) = embed(embedder, LONG * 40, truncate_prompt_tokens=10)
    (end,) = embed(embedder, LONG * 40, tokenization_kwargs=CUT | {"truncation_side": "left"})
    assert start.prompt_token_ids == whole[:9] + whole[-1:]
    assert end.prompt_token_ids == whole[:1] + whole[-255:]
    assert len(embed(embedder, " " * 300_000 + "word")[0].prompt_token_ids) == 3
    assert embed(embedder, [whole], truncate_prompt_tokens=10)[0].outputs == start.outputs
    assert len(embed(LLM(EMBEDDER, max_model_len=300), LONG, **CUT)[0].prompt_token_ids) == 300
    with pytest.raises(InvalidValue, match=r"documents\[1\] has"):
        embedder.score(QUERY, ["short", LONG], use_tqdm=False)
    limits = Rules(query_tokens=2, document_tokens=8)
    query, document = embedder._pooling.encoder.encode([Pair(LONG, LONG)], limits, "documents")
    assert (query.tokens, document.tokens) == (whole[:3] + whole[-1:], start.prompt_token_ids)
    judge = LLM(decoder("judge"))
    for llm, limit in (reranker, 512), (judge, 400):
        with pytest.raises(InvalidValue, match=f"length is {limit} tokens"):
            llm.score(QUERY, LONG, use_tqdm=False)
        (cut,) = llm.score(QUERY, LONG, use_tqdm=False, **CUT)
        assert limit - 3 <= len(cut.prompt_token_ids) <= limit
    text = judge.get_tokenizer().decode(cut.prompt_token_ids)
    assert (QUERY in text, text.endswith("assistant")) == (True, True)


def test_each_model_says_what_it_cannot_do(embedder, reranker, small_llm):
    for call, cause in [
        (lambda: embedder.generate("text"), "does not generate"),
        (lambda: reranker.embed("text"), "makes no embeddings"),
        (lambda: small_llm.embed("text"), "only generates text"),
        (lambda: reranker.score(["a", "b"], ["a", "b", "c"]), "2 queries for 3 documents"),
        (lambda: reranker.score("a", {"prompt": "b"}), "must be strings"),
        (lambda: embedder.embed([[9906, 1917]]), "check_embedding_ctx_length"),
        (lambda: embedder.embed("text", truncate_prompt_tokens=1), "needs 2 even without"),
    ]:
        with pytest.raises(InvalidValue, match=cause):
            call()


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("config.json", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"stride": 1}}}, "stride"),
        ("sentence_bert_config.json", {"max_seq_length": float("inf")}, "max_seq_length"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
        ("modules.json", None, "the module Dense"),
    ],
)
def test_what_would_give_other_vectors_is_refused_by_name(tmp_path, name, changes, cause):
    folder = altered(
        locate(EMBEDDER), tmp_path, name if changes else "config.json", **changes or {}
    )
    if not changes:
        dense = {"path": "2_Dense", "type": "sentence_transformers.models.Dense"}
        (folder / name).write_text(json.dumps([*json.loads((folder / name).read_text()), dense]))
    with pytest.raises(ModelError, match=cause):
        LLM(folder)
