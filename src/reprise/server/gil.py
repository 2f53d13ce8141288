"""Sharing the interpreter between the engine's thread and the event loop."""

import sys


def switch_threads_quickly() -> None:
    """The engine's thread asks for the GIL once a step, and should not wait 5 ms to get it."""
    sys.setswitchinterval(0.0005)
