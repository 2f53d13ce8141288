import pytest

from tests.server.harness import serving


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
