"""One round of benchmarks/race.py, on a model too small for its figures to mean anything."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.server.harness import serving

RACE = Path(__file__).parents[1] / "benchmarks" / "race.py"


@pytest.mark.slow
def test_a_running_server_races_one_that_is_started(babbler):
    with serving(babbler) as server:
        servers = f"started={sys.executable}", f"running={server.url}"
        command = [sys.executable, RACE, *servers, "--model", babbler, "--rounds", "1"]
        heading, *rows = subprocess.check_output(command, text=True).splitlines()
        assert server.metric("request_success_total") == 1 + 7 + 32 + 24 + 8
    assert heading.split() == ["started", "running", "lead"]
    assert [row.split()[0] for row in rows] == ["cold", "warm", "decode", "shared", "chat", "no"]
