"""Valkey or Redis, started and killed by a test."""

import shutil
import socket
import subprocess
from contextlib import suppress

import pytest
import valkey

from tests.server.harness import wait_until


class Valkey:
    """A real server of the test's own."""

    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self._folder = folder
        self.url = f"valkey://127.0.0.1:{self._port}"
        self.client = valkey.from_url(self.url)
        self.start()

    def start(self):
        program = shutil.which("valkey-server") or shutil.which("redis-server")
        if not program:
            pytest.skip("needs valkey-server or redis-server")
        options = ["--bind", "127.0.0.1", "--port", str(self._port), "--save", ""]
        self.process = subprocess.Popen(
            [program, *options], cwd=self._folder, stdout=subprocess.DEVNULL
        )
        wait_until(self._answers)

    def dump(self):
        return {name: self.client.get(name) for name in sorted(self.client.keys())}

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        with suppress(valkey.ConnectionError):
            return self.client.ping()
        return False
