"""Running `reprise serve` for the length of a benchmark or a test."""

import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from reprise.errors import ModelError


class Launched(NamedTuple):
    url: str
    process: "subprocess.Popen[str]"
    log: list[str]


@contextmanager
def launch(model: str, *flags: str, python: str = sys.executable) -> Iterator[Launched]:
    """Start a server on a free port, with the Reprise that `python` has. It is killed on exit."""
    command = [python, "-m", "reprise", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        log: list[str] = []
        reader = threading.Thread(target=log.extend, args=[process.stderr])
        try:
            for line in process.stderr:
                log.append(line)
                if found := re.search(r"Serving on (\S+)", line):
                    reader.start()
                    yield Launched(found[1], process, log)
                    return
            raise ModelError(f"The server did not start. It said:\n{''.join(log)}")
        finally:
            process.kill()
            if reader.is_alive():
                reader.join()
