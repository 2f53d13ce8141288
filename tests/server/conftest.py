import pytest

from tests.server.harness import MARKS, serving
from tests.support import with_special_tokens
from tests.templates import TEMPLATES


@pytest.fixture(scope="session")
def real_server(small):
    with serving(small, "--max-num-batched-tokens", "64") as server:
        yield server


@pytest.fixture(scope="session")
def quick_server(babbler):
    with serving(babbler, "--served-model-name", "babbler", "alias") as server:
        yield server


def emptied(server):
    assert server.reset(reset_running_requests=True)
    return server


@pytest.fixture
def real(real_server):
    """SmolLM2, with nothing cached."""
    return emptied(real_server)


@pytest.fixture
def server(quick_server):
    """A random model, with nothing cached."""
    return emptied(quick_server)


@pytest.fixture(scope="session")
def marked(babbler, tmp_path_factory):
    """The random model, with a token for each mark of reasoning and calls, as real ones have."""
    return with_special_tokens(babbler, tmp_path_factory.mktemp("marked"), MARKS)


@pytest.fixture(scope="session")
def agent_server(marked):
    with serving(marked, "--chat-template", TEMPLATES["hermes"]) as server:
        yield server


@pytest.fixture
def agent(agent_server):
    """A random model whose template has tools and reasoning, with nothing cached."""
    return emptied(agent_server)
