"""How many cores and how much memory this process may really use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def usable_cores(root: Path = Path("/")) -> int:
    """The cores of the CPU affinity mask, or fewer under a cgroup quota.

    Hardware threads of one core count once, since one of them keeps its multipliers busy.
    """
    limits = [sum(map(len, cores_by_node(root).values())) or psutil.cpu_count(logical=False) or 1]
    for group in _cgroups(root, "cpu"):
        words = _read(group, "cpu.max") or _read(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if words and words[0].isdecimal():
            # Rounded down: a thread over the quota gets all of them throttled.
            limits.append(max(1, math.floor(int(words[0]) / int(words[1]))))
    return min(limits)


def cores_by_node(root: Path = Path("/")) -> dict[int, list[list[int]]]:
    """For each NUMA node, its cores in the affinity mask, each as its hardware threads.

    Only Linux tells this, so anywhere else there are none.
    """
    nodes: dict[int, dict[str, list[int]]] = {}
    for cpu in sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ():
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = next((int(link.name[4:]) for link in folder.glob("node[0-9]*")), 0)
        (core,) = _read(folder, "topology/thread_siblings_list") or [str(cpu)]
        nodes.setdefault(node, {}).setdefault(core, []).append(cpu)
    return {node: list(cores.values()) for node, cores in nodes.items()}


def memory_bytes(root: Path = Path("/")) -> tuple[int, int]:
    """Total and available memory, within any cgroup limit."""
    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
    for group in _cgroups(root, "memory"):
        words = _read(group, "memory.max", "memory.current") or _read(
            group, "memory.limit_in_bytes", "memory.usage_in_bytes"
        )
        if words and words[0].isdecimal():
            limit, used = map(int, words)
            # Usage includes the page cache, such as the checkpoint just read, which can be dropped.
            words = _read(group, "memory.stat")
            stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            for name in ("active_file", "inactive_file"):
                used -= stat.get(f"total_{name}", stat.get(name, 0))
            total, available = min(total, limit), min(available, max(0, limit - used))
    return total, available


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, under version 1 or 2."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                path = Path(name.lstrip("/"))
                for level in (path, *path.parents):
                    yield root / "sys/fs/cgroup" / controllers / level


def _read(group: Path, *names: str) -> list[str]:
    try:
        return [word for name in names for word in (group / name).read_text().split()]
    except OSError:
        return []
