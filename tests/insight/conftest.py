import json
import shutil

import pytest

from reprise.cli import app
from tests.insight.logs import as_lines


@pytest.fixture(scope="session")
def weightless(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weightless")
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(small / name, folder)
    return folder


@pytest.fixture
def run(weightless, tmp_path, capsys):
    """Runs `reprise analyze` on a file, on its bytes or on records, and returns what it prints."""

    def run(log, *flags, model=weightless):
        if isinstance(log, list | bytes):
            (tmp_path / "log").write_bytes(as_lines(log).encode() if isinstance(log, list) else log)
            log = tmp_path / "log"
        arguments = ["analyze", log, "--model", model, *flags]
        app(list(map(str, arguments)), result_action="return_value", exit_on_error=False)
        return capsys.readouterr()

    return run


@pytest.fixture
def analyze(run):
    return lambda log, *flags, **model: json.loads(run(log, "--per-request", *flags, **model).out)
