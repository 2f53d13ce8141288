"""Runs a harness under atheris: `python -m tests.fuzz.run NAME [libFuzzer's flags or inputs]`."""

import sys
from importlib import import_module

import atheris

if __name__ == "__main__":
    # What an editable install's own finder loads is not instrumented, so it is asked last.
    sys.meta_path.sort(key=lambda finder: type(finder).__name__.startswith("ScikitBuild"))
    with atheris.instrument_imports(include=["reprise"]):
        harness = import_module(f"tests.fuzz.{sys.argv.pop(1)}")
    atheris.Setup(sys.argv, harness.check)
    atheris.Fuzz()
