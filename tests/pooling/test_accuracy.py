"""Vectors and scores are those of sentence-transformers."""

import numpy as np
import pytest

from reprise import LLM, PoolingParams
from reprise.models.hub import locate
from tests.pooling.models import write_roberta
from tests.pooling.texts import EMBEDDER, LONG, PASSAGES, QUERY, RERANKER
from tests.support import altered

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
CUT = {"truncate_prompt_tokens": -1, "use_tqdm": False}
slow = pytest.mark.slow


def assert_same_vectors(model, texts, **options):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(str(model), device="cpu").encode(texts)
    results = LLM(model, **options).embed(texts, **CUT)
    ours = np.array([result.outputs.embedding for result in results])
    # A cosine of 0.999 is an error of 4.5%. This also checks the lengths.
    assert (np.linalg.norm(ours - expected, axis=1) < 0.02 * np.linalg.norm(expected, axis=1)).all()


def assert_same_scores(model, pairs, tolerance, **options):
    from sentence_transformers import CrossEncoder

    expected = CrossEncoder(str(model), device="cpu").predict(pairs, batch_size=1)
    results = LLM(model, **options).score(*map(list, zip(*pairs, strict=True)), **CUT)
    assert [result.outputs.score for result in results] == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(
    "model",
    [
        EMBEDDER,
        *(pytest.param(name, marks=slow) for name in ("intfloat/e5-small-v2", MULTILINGUAL)),
    ],
)
def test_real_embedders(model):
    assert_same_vectors(model, [*PASSAGES, LONG])


def test_a_real_reranker():
    pairs = [(QUERY, text) for text in (*PASSAGES, LONG)] + [(LONG, LONG[7:]), (LONG, QUERY)]
    assert_same_scores(RERANKER, pairs, 0.05)


@slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 16}}}),
        ("tokenizer_config.json", {"do_lower_case": False}),
        ("1_Pooling/config.json", {"include_prompt": False}),
    ],
)
def test_an_embedders_rarer_settings(tmp_path, name, changes):
    assert_same_vectors(altered(locate(EMBEDDER), tmp_path, name, **changes), [*PASSAGES, LONG])


@slow
def test_a_rerankers_default_prompt(tmp_path):
    from sentence_transformers import CrossEncoder

    prompted = CrossEncoder(RERANKER, prompts={"q": "Recipes for: "}, default_prompt_name="q")
    prompted.save_pretrained(str(tmp_path), create_model_card=False)
    assert_same_scores(tmp_path, [(QUERY, text) for text in PASSAGES], 0.05)


def test_vllms_options_override_the_files(tmp_path, small):
    def vector(model, **options):
        return LLM(model, **options).embed(QUERY, **CUT)[0].outputs.embedding

    name, first = "1_Pooling/config.json", {"pooling_mode": "cls"}
    folder = altered(locate(EMBEDDER), tmp_path, name, **first)
    assert vector(EMBEDDER, pooler_config={"pooling_type": "CLS"}) == vector(folder)
    assert len(vector(EMBEDDER, pooler_config={"dimensions": 32})) == 32
    assert len(vector(small, convert="embed", load_format="dummy", max_model_len=64)) == 576


@slow
@pytest.mark.parametrize("pooling", ["cls", ("max", "mean_sqrt_len_tokens", "weightedmean")])
def test_xlm_roberta_with_texts_longer_than_a_batch(tmp_path, instruction_set, pooling):
    model = write_roberta(tmp_path, MULTILINGUAL, pooling=pooling)
    assert_same_vectors(model, [*PASSAGES, LONG, "a <pad> b"])


@slow
def test_an_xlm_roberta_reranker(tmp_path):
    model = write_roberta(tmp_path, MULTILINGUAL, scores=True)
    assert_same_scores(model, [(QUERY, text) for text in (*PASSAGES, LONG)], 1e-4, dtype="float32")


def test_a_decoder_embeds_its_last_token(decoder):
    assert_same_vectors(decoder("embedder"), [*filter(None, PASSAGES), LONG])


@pytest.mark.parametrize("kind", ["judge", pytest.param("classifier", marks=slow)])
def test_a_decoder_scores_by_its_template(decoder, kind):
    assert_same_scores(decoder(kind), [(QUERY, text) for text in PASSAGES], 1e-4, dtype="float32")


def test_an_embedder_scores_by_the_cosine_and_shortens_vectors(embedder):
    query, *others = (r.outputs.embedding for r in embedder.embed([QUERY, *PASSAGES], **CUT))
    scores = [result.outputs.score for result in embedder.score(QUERY, PASSAGES, **CUT)]
    assert scores == pytest.approx(np.dot(others, query), abs=1e-6)
    (short,) = embedder.embed(QUERY, pooling_params=PoolingParams(dimensions=32), **CUT)
    assert short.outputs.embedding == pytest.approx(query[:32] / np.linalg.norm(query[:32]))
