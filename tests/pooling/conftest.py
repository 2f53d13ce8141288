from functools import cache

import pytest

from reprise import LLM
from tests.pooling.models import write_decoder
from tests.pooling.texts import EMBEDDER, RERANKER


@pytest.fixture(scope="session")
def decoder(tmp_path_factory, small):
    return cache(lambda kind: write_decoder(tmp_path_factory.mktemp(kind), small, kind))


@pytest.fixture(scope="session")
def embedder():
    """It keeps no results."""
    return LLM(EMBEDDER, enable_prefix_caching=False)


@pytest.fixture(scope="session")
def reranker():
    return LLM(RERANKER, enable_prefix_caching=False)
