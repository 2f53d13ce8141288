"""Watching that Ray stays on loopback."""

from pathlib import Path


def calls_abroad():
    """Attempts to reach any address but loopback, in this thread's network."""
    net = Path("/proc/thread-self/net")
    names, values = (line.split() for line in (net / "snmp").read_text().splitlines()[:2])
    return int(values[names.index("OutNoRoutes")])
