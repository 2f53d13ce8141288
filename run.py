#!/usr/bin/env python3
"""Serve or test this checkout. It sets up all that it needs in .venv, with nothing but Python.

python3 run.py serve [MODEL] [FLAGS]
python3 run.py test [PYTEST'S ARGUMENTS]
python3 run.py setup
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PYTEST = "--numprocesses=auto", "--maxprocesses=8", "--dist=loadfile", "--durations=10"


def install(what, inputs, *commands):
    """Runs pip with each list of arguments, unless that was done for these very inputs."""
    digest = hashlib.sha256(b"".join(inputs)).hexdigest()
    stamp = VENV / f".installed-{what}"
    if stamp.exists() and stamp.read_text() == digest:
        return
    print(f"Installing the {what} into .venv. This takes a few minutes.", file=sys.stderr)
    for arguments in commands:
        pip = [VENV / "bin/python", "-m", "pip", "install", "--quiet", *arguments]
        if status := subprocess.run(pip, cwd=ROOT).returncode:
            sys.exit(status)
    stamp.write_text(digest)


def set_up(for_tests):
    import tomllib

    if not (VENV / "bin/pip").exists():
        venv.create(VENV, symlinks=True, with_pip=True)
    project, requirements = ROOT / "pyproject.toml", ROOT / "requirements-dev.txt"
    sources = [path for path in ROOT.glob("csrc/**/*") if path.suffix in (".h", ".cpp", ".py")]
    # The compiler stays in the environment, so that its cache of what it has built stays valid.
    tools = tomllib.loads(project.read_text())["build-system"]["requires"]
    editable = ["--no-build-isolation", "--editable", "."]
    inputs = [path.read_bytes() for path in (project, *sorted(sources))]
    inputs += (os.fsencode(os.environ.get(name, "")) for name in ("CXX", "CXXFLAGS"))
    install("server", inputs, [*tools, "editables"], editable)
    if for_tests:
        install("test-tools", [requirements.read_bytes()], ["--requirement", requirements])


def main(command="", *arguments):
    if command not in ("serve", "test", "setup"):
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Reprise needs Python 3.11 or later.")
    set_up(for_tests=command != "serve")
    if command == "serve":
        # Any other way of naming a model overrides the first --config.
        (defaults := VENV / "defaults.yaml").write_text(f"model: {MODEL}\n")
        os.execv(VENV / "bin/reprise", ["reprise", "serve", "--config", defaults, *arguments])
    if command == "test":
        # Without bytecode, every process that a test starts would compile the package again.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.chdir(ROOT)
        os.execv(VENV / "bin/pytest", ["pytest", *PYTEST, "-m", "not slow", *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
