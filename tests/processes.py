"""Running `reprise` in a real process, forked from one that has already done its imports.

Imports are most of a small server's start. A test of the start itself, or one that needs its
process to inherit more than the environment, uses `subprocess` or `reprise.bench.launch`.
"""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from reprise.cli import main

_FORKS = multiprocessing.get_context("forkserver")
_PRELOADED = """pytest reprise.cli reprise.server.app httptools huggingface_hub llguidance
    rich.console rich.table tokenizers tqdm uvicorn.protocols.http.auto valkey"""
_FORKS.set_forkserver_preload(_PRELOADED.split())


def _run_main(arguments, environment, folder):
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, name in enumerate(("stdout", "stderr"), start=1):
        os.dup2(os.open(folder / name, os.O_WRONLY), descriptor)
    sys.argv = ["reprise", *arguments]
    main()


class Forked:
    """Has the parts of `subprocess.Popen` that the tests use. Its output goes to files."""

    def __init__(self, arguments, folder):
        self.stdout, self.stderr = folder / "stdout", folder / "stderr"
        self.stdout.touch()
        self.stderr.touch()
        given = list(map(str, arguments)), dict(os.environ), folder
        self._process = _FORKS.Process(target=_run_main, args=given)
        self._process.start()
        self.pid = self._process.pid

    def wait(self, timeout=None):
        """The exit status, or None if it still runs after the timeout."""
        self._process.join(timeout)
        return self._process.exitcode

    def send_signal(self, number):
        if self._process.is_alive():
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@contextmanager
def forked(*arguments):
    with tempfile.TemporaryDirectory() as folder:
        process = Forked(arguments, Path(folder))
        try:
            yield process
        finally:
            process.kill()
            process.wait()


def run_reprise(*arguments, check=True):
    """Like `subprocess.run`, with the output captured as text."""
    with forked(*arguments) as process:
        status = process.wait(300)
        output = process.stdout.read_text(), process.stderr.read_text()
    assert status is not None, "It never ended."
    assert status == 0 or not check, output[1]
    return subprocess.CompletedProcess(arguments, status, *output)


class ForkedServer(NamedTuple):
    url: str
    process: Forked


@contextmanager
def fork_server(model, *flags):
    """`reprise serve` on a free port."""
    with forked("serve", model, "--port", 0, *flags) as process:
        deadline = time.monotonic() + 300
        while not (found := re.search(r"Serving on (\S+)\n", log := process.stderr.read_text())):
            assert process.wait(0.01) is None, process.stderr.read_text()
            assert time.monotonic() < deadline, log
        yield ForkedServer(found[1], process)
