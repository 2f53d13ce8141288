"""A short, seeded run of benchmarks/soak.py."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[1] / "benchmarks" / "soak.py"


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("valkey-server") or shutil.which("redis-server")),
    reason="needs valkey-server or redis-server",
)
def test_everything_at_once_changes_no_answer_and_no_count(babbler):
    command = [sys.executable, SOAK, babbler, "--rounds", "7", "--tier-size", "1M"]
    rows = subprocess.check_output(command, text=True).splitlines()
    counts = {name: int(count) for count, name in (row.split(maxsplit=1) for row in rows)}
    assert counts["kills of server"] == counts["kills of Valkey"] == 1
    assert counts["answers"] > 100
    assert counts.keys() >= {"accepted drafts", "preemptions", "disk hits", "valkey hits"}
    # Calls to the cache API are too rare for so short a run to be sure of each.
    assert [name for name, count in counts.items() if not count and "/" not in name] == []
