"""Embedding and reranking over HTTP, with the usual clients."""

import base64

import numpy as np
import ollama
import openai
import pytest

from tests.pooling.texts import EMBEDDER, LONG, PASSAGES, QUERY, RERANKER
from tests.server.harness import Server, serving

TEXTS = PASSAGES[:4]


@pytest.fixture(scope="module")
def server(babbler, decoder):
    beside = f"embedder={EMBEDDER}", RERANKER, f"judge={decoder('judge')}"
    flags = "--served-model-name", "chat", "--api-key", "none", "bob"
    with serving(babbler, *flags, "--pooling-models", *beside) as server:
        yield server


def vectors(server, texts, **options):
    reply = server.client.embeddings.create(model="embedder", input=texts, **options)
    return [own.embedding for own in reply.data], reply.usage.prompt_tokens_details["cached_tokens"]


def test_vectors_are_the_librarys_in_every_format(server, embedder):
    expected = [result.outputs.embedding for result in embedder.embed(TEXTS, use_tqdm=False)]
    assert (
        vectors(server, TEXTS)[0] == vectors(server, TEXTS, encoding_format="float")[0] == expected
    )
    assert vectors(server, embedder.get_tokenizer().encode(TEXTS[0]))[0] == expected[:1]
    options = {"encoding_format": "base64", "extra_body": {"embed_dtype": "float16"}}
    (short,), _ = vectors(server, TEXTS[0], dimensions=16, **options)
    start = np.array(expected[0][:16])
    halves = np.frombuffer(base64.b64decode(short), "<f2")
    assert halves == pytest.approx(start / np.linalg.norm(start), abs=1e-3)
    llamas = ollama.Client(server.url, headers={"Authorization": "Bearer none"})
    assert llamas.embed("embedder:latest", [*TEXTS, LONG]).embeddings[:-1] == expected
    assert len(llamas.embeddings("embedder", TEXTS[0]).embedding) == 384
    assert llamas.show("embedder").capabilities == ["embedding"]


def test_each_key_has_its_own_results(server):
    bob, texts = Server(server.launched, "bob"), ["A secret plan."]
    assert [vectors(own, texts)[1] for own in (server, server, bob, bob)] == [0, 6, 0, 6]
    assert bob.reset()
    assert [vectors(own, texts)[1] for own in (server, bob)] == [6, 0]
    pooled = [own for own in server.samples() if own.name == "reprise:pooled_tokens_total"]
    assert {own.labels["source"] for own in pooled if own.value} == {"cache", "compute"}


def test_reranking_and_scoring_agree(server, reranker):
    scores = [own.outputs.score for own in reranker.score(QUERY, TEXTS, use_tqdm=False)]
    for pairs in ({"text_1": QUERY, "text_2": TEXTS}, {"queries": [QUERY] * 4, "items": TEXTS}):
        data = server.http.post("/score", json=pairs).json()["data"]
        assert [own["score"] for own in data] == scores
    body = {"model": RERANKER, "query": QUERY, "documents": [{"text": own} for own in TEXTS[::-1]]}
    reply = server.http.post("/v1/rerank", json=body | {"top_n": 2}).json()
    best = {"index": 3, "relevance_score": scores[0], "document": {"text": TEXTS[0]}}
    assert (reply["results"][0], len(reply["results"])) == (best, 2)


def test_a_decoder_beside_the_chat_model_reuses_the_query(server):
    body = {"model": "judge", "query": QUERY * 5, "documents": TEXTS}
    usage = server.http.post("/rerank", json=body).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= 3 * 48
    assert server.chat("Hello").usage.completion_tokens == 8


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v1/embeddings", {"input": ["fine", LONG]}, 400, "256 tokens. However, input[1] has"),
        ("/api/embed", {"input": LONG, "truncate": False}, 400, "256 tokens"),
        ("/v1/embeddings", {"input": []}, 400, "Send 1 to 2048"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, 400, "Send 1 to 2048"),
        ("/v1/embeddings", {"input": [[101, -5]]}, 400, "out of vocabulary"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, 400, "from 1 to 384"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 0}, 400, "from 1 to 256"),
        ("/v1/embeddings", {"input": "a", "cache_salt": ""}, 400, "cache_salt"),
        ("/v1/embeddings", {"input": "a", "model": "chat"}, 400, "Set model to embedder"),
        ("/v1/embeddings", {"input": "a", "model": "ada"}, 404, "Set model to embedder"),
        ("/v1/completions", {"prompt": "a", "model": "embedder"}, 400, "only makes embeddings"),
        ("/v1/rerank", {"query": "a"}, 400, "documents is required"),
        ("/score", {"text_1": ["a", "b"], "text_2": "c"}, 400, "2 queries for 1"),
    ],
)
def test_a_bad_request_is_told_why(server, path, body, status, cause):
    response = server.http.post(path, json=body)
    assert (response.status_code, cause in response.text) == (status, True), response.text


@pytest.mark.parametrize("kind", ["encoder", pytest.param("embedder", marks=pytest.mark.slow)])
def test_an_embedder_is_served_alone(decoder, kind):
    model = EMBEDDER if kind == "encoder" else decoder(kind)
    with serving(model, "--served-model-name", "embedder") as server:
        assert [card.id for card in server.client.models.list()] == ["embedder"]
        cut = {"extra_body": {"truncate_prompt_tokens": -1}}
        (first, _), (again, hit) = (vectors(server, LONG, **cut) for _ in range(2))
        assert (first == again, hit >= 256) == (True, True)
        assert server.reset()
        assert vectors(server, LONG, **cut) == (first, 0)
        assert "reprise:pooled_tokens_total" in server.http.get("/metrics").text
        assert server.http.get("/health").is_success
        with pytest.raises(openai.BadRequestError, match="only makes embeddings"):
            server.chat("Hello")


@pytest.mark.slow
def test_a_judge_alone_scores_and_generates_from_one_cache(decoder):
    with serving(decoder("judge")) as server:
        reply = server.http.post("/score", json={"text_1": QUERY, "text_2": TEXTS[0]}).json()
        assert 0 < reply["data"][0]["score"] < 1
        answer = server.complete("<|im_start|>system\nSay yes or no: is it so?")
        assert answer.usage.prompt_tokens_details.cached_tokens >= 8
