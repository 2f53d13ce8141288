import pytest

from tests.adapters.training import write_adapter


@pytest.fixture(scope="session")
def adapters(tiny, tmp_path_factory):
    """Three for the tiny model, of different ranks and modules."""
    root = tmp_path_factory.mktemp("adapters")
    return [
        write_adapter(root / "all", tiny, 1),
        write_adapter(root / "wide", tiny, 2, r=16),
        write_adapter(root / "few", tiny, 3, target_modules=["q_proj", "v_proj"], strength=2),
    ]
