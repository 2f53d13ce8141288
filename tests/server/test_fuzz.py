"""Requests made up from the server's own OpenAPI schema never get a 500."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.server.harness import serving


@pytest.mark.slow
def test_no_request_is_a_server_error(babbler, tmp_path):
    with serving(babbler, "--override-generation-config", '{"max_new_tokens": 3}') as server:
        options = "--checks not_a_server_error --seed 1 --max-examples 25 --phases coverage,fuzzing"
        program = Path(sys.executable).with_name("schemathesis")
        command = [program, "run", f"{server.url}/openapi.json", *options.split()]
        hooks = os.environ | {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("fuzz_hooks.py"))}
        done = subprocess.run(command, cwd=tmp_path, env=hooks, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-5000:]
        assert server.metric("generation_tokens_total") > 100
        assert server.http.get("/health").is_success
