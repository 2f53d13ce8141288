import mmap
import os
from pathlib import Path

import psutil
import pytest

from reprise import LLM, InvalidValue
from reprise.backends.cpu import _native
from reprise.backends.cpu.machine import cores_by_node, memory_bytes, usable_cores
from tests.support import answers, ask, tokens

MB = 2**20


def system(root, membership, files):
    for name, text in {"../../../proc/self/cgroup": membership, **files}.items():
        path = (root / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    return root


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="Only Linux lists them.")
def test_the_instruction_sets_are_those_that_the_system_reports():
    """Or a build could run the portable kernels, correctly and five times as slowly."""
    avx512 = "avx512f avx512bw avx512dq avx512vl"
    needs = {"avx512_zen": f"{avx512} avx512_vnni AuthenticAMD"}
    needs |= {"avx512_vnni": f"{avx512} avx512_vnni", "avx512": avx512, "avx2": "avx2 fma f16c"}
    needs |= {"neon": "asimddp", "portable": ""}
    reported = set(Path("/proc/cpuinfo").read_text().split())
    expected = [name for name, flags in needs.items() if reported >= set(flags.split())]
    assert _native.instruction_sets() == expected


def test_it_runs_without_what_only_linux_has(tiny, tmp_path, monkeypatch):
    expected = answers(ask(LLM(tiny), [tokens(40)]))
    monkeypatch.delenv("REPRISE_CPU_THREADS", raising=False)
    for module, name in (
        (os, "sched_getaffinity"),
        (os, "sched_setaffinity"),
        (mmap, "MADV_HUGEPAGE"),
    ):
        monkeypatch.delattr(module, name, raising=False)
    assert usable_cores(tmp_path) == psutil.cpu_count(logical=False)
    assert answers(ask(llm := LLM(tiny, cache_dir=tmp_path), [tokens(40)])) == expected
    assert llm.reset_prefix_cache()


def test_hardware_threads_count_as_one_core_and_nodes_stay_together(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(7), raising=False)
    for cpu in range(8):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        (folder / f"node{cpu % 2}").mkdir(parents=True)
        (folder / "topology").mkdir()
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    assert cores_by_node(tmp_path) == {0: [[0, 4], [2, 6]], 1: [[1, 5], [3]]}
    assert usable_cores(tmp_path) == 4


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, 2),
        (
            "4:cpu,cpuacct:/docker/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": 400000, "cpu,cpuacct/cpu.cfs_period_us": 100000},
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
    ],
)
def test_cores_follow_affinity_and_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    assert usable_cores(system(tmp_path, membership, files)) == cores


@pytest.mark.parametrize(
    ("membership", "limit", "usage", "stat"),
    [
        ("0::/", "memory.max", "memory.current", "memory.stat"),
        (
            "7:memory:/",
            "memory/memory.limit_in_bytes",
            "memory/memory.usage_in_bytes",
            "memory/memory.stat",
        ),
    ],
)
def test_memory_follows_the_limit_and_page_cache_is_free(tmp_path, membership, limit, usage, stat):
    files = {limit: 100 * MB, usage: 70 * MB, stat: f"anon 1\ninactive_file {30 * MB}"}
    assert memory_bytes(system(tmp_path, membership, files)) == (100 * MB, 60 * MB)


@pytest.mark.parametrize(("name", "value"), [("ISA", "mmx"), ("THREADS", "0"), ("THREADS", "all")])
def test_a_bad_variable_is_named(tiny, monkeypatch, name, value):
    monkeypatch.setenv(f"REPRISE_CPU_{name}", value)
    with pytest.raises(InvalidValue, match=f"REPRISE_CPU_{name}"):
        LLM(tiny)
