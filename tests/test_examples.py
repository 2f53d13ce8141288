import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from reprise.bench.launch import launch
from tests.pooling.texts import EMBEDDER, RERANKER

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(scope="module")
def url(small):
    with launch(str(small)) as server:
        yield server.url


def run(name, argument):
    """What an example prints, and the cached and the prompt tokens of each of its requests."""
    shown = subprocess.check_output([sys.executable, EXAMPLES / name, argument], text=True)
    counts = re.findall(r"\[(\d+) of (\d+) prompt tokens cached\]", shown)
    return shown, [(int(cached), int(prompt)) for cached, prompt in counts]


def test_later_questions_reuse_the_document(small):
    shown, (first, *later) = run("document_qa.py", small)
    assert "Lindqvist" in shown
    assert first[0] == 0
    assert [cached > 0.9 * prompt for cached, prompt in later] == [True] * 3


@pytest.mark.parametrize(("name", "sign"), [("chat.py", "> How long"), ("agent.py", "tell_user(")])
def test_each_request_reuses_the_one_before_and_its_reply(url, name, sign):
    shown, counts = run(name, url)
    assert sign in shown
    assert [cached > before for (_, before), (cached, _) in pairwise(counts)] == [True] * 3


@pytest.mark.slow
def test_langchain_does_a_round_of_rag_on_one_server(small):
    beside = "--pooling-models", f"embed={EMBEDDER}", f"rerank={RERANKER}"
    with launch(str(small), "--served-model-name", "chat", *beside) as server:
        context, answer = run("rag.py", server.url)[0].split("> ")
    assert context.startswith("The lighthouse was built")
    assert "Lindqvist" in answer


@pytest.mark.slow
def test_later_questions_reuse_the_scanned_page():
    shown, (first, *later) = run("document_image.py", "HuggingFaceTB/SmolVLM-256M-Instruct")
    assert [answer in shown for answer in ("4417", "Ansel", "336")] == [True] * 3
    assert first[0] == 0
    assert [cached > 0.9 * prompt for cached, prompt in later] == [True] * 2
