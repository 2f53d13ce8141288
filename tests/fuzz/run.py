"""Runs a harness under atheris: `python -m tests.fuzz.run NAME [libFuzzer's flags or inputs]`."""

import sys
from importlib import import_module

import atheris

if __name__ == "__main__":
    with atheris.instrument_imports(include=["reprise"]):
        harness = import_module(f"tests.fuzz.{sys.argv.pop(1)}")
    atheris.Setup(sys.argv, harness.check)
    atheris.Fuzz()
