"""Compiles the kernels. Hatchling calls this for every wheel and every editable install.

The compiler is the Clang in the `ziglang` package, so a machine needs none of its own, and any
machine can build for any other. These variables change a build:

    REPRISE_TARGET   One of WHEELS, in place of this machine
    CXX, CXXFLAGS    Another compiler for this machine, and more flags
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nanobind
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCES = Path(__file__).parent
MODULE = "reprise/backends/cpu/_native"
# Zig's name for each target, and its wheel's.
WHEELS = {
    "x86_64-linux-gnu.2.28": "manylinux_2_28_x86_64",
    "aarch64-linux-gnu.2.28": "manylinux_2_28_aarch64",
    "aarch64-macos.13.0": "macosx_13_0_arm64",
    "x86_64-macos.13.0": "macosx_13_0_x86_64",
}
# With nanobind, one module serves every Python from 3.12 on, if it has a GIL.
HAS_STABLE_ABI = sys.version_info >= (3, 12) and not sysconfig.get_config_var("Py_GIL_DISABLED")

FLAGS = [
    *("-std=c++20", "-O3", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-fno-math-errno"),
    "-ffp-contract=off",  # No result may depend on which multiplies and adds a compiler fuses.
    "-fno-delete-null-pointer-checks",  # Or GCC 12 drops the calls of some loops that store.
]
AVX512 = ["-mfma", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86_SETS = {
    "avx512_zen": [*AVX512, "-mavx512vnni", "-DREPRISE_ZEN"],
    "avx512_vnni": [*AVX512, "-mavx512vnni"],
    "avx512": AVX512,
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
}
Unit = list[str | Path]  # A source file, with its own flags.


def this_machine() -> str:
    processor = {"arm64": "aarch64"}.get(platform.machine(), platform.machine())
    if sys.platform == "darwin":
        return f"{processor}-macos.13.0"
    return f"{processor}-linux-{'gnu.2.28' if platform.libc_ver()[0] == 'glibc' else 'musl'}"


class Compiler:
    def __init__(self, target: str) -> None:
        self.target = target
        given = shlex.split(os.environ.get("CXX", "")) if target == this_machine() else []
        zig = [sys.executable, "-m", "ziglang", "c++", "-target", target, "-g0"]
        self._command = [*(given or zig), *FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]
        self.is_portable = not given  # Another compiler links this machine's own libraries.
        self._neon = "-march=armv8.2-a+dotprod" if given else "-mcpu=generic+v8_2a+dotprod"

    def kernels(self) -> list[Unit]:
        """With their thread pool and their dispatch, and no Python."""
        sets = {"x86_64": X86_SETS, "aarch64": {"neon": [self._neon]}}
        own = sets.get(self.target.split("-")[0], {}) | {"portable": ["-DREPRISE_PORTABLE"]}
        table = SOURCES / "kernels/table.cpp"
        units: list[Unit] = [[table, f"-DREPRISE_ISA={name}", *own[name]] for name in own]
        units += ([SOURCES / f"{name}.cpp"] for name in ("dispatch", "experts", "thread_pool"))
        return [[*unit, "-Wall", "-Wextra"] for unit in units]

    def link(self, units: Sequence[Unit], output: Path, *flags: str) -> None:
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = [Path(folder, f"{number}.o") for number in range(len(units))]
            list(pool.map(lambda unit, to: self.run(*unit, "-c", "-o", to), units, objects))
            # A warning about the C++ library, which Zig compiles now, is not ours to mend.
            self.run(*objects, *flags, "-pthread", "-w", "-o", output)

    def run(self, *arguments: str | Path) -> None:
        subprocess.run([*self._command, *arguments], check=True)


@contextmanager
def python_headers(installed: Path) -> Iterator[Path]:
    """A copy that stands alone. Debian's pyconfig.h only includes one that Zig would not find."""
    if not (installed / "Python.h").exists():
        sys.exit("This Python lacks its C headers. Install python3-dev, or use one from uv.")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(installed, folder, dirs_exist_ok=True)
        for own in installed.parent.glob(f"{platform.machine()}-*/{installed.name}/pyconfig.h"):
            shutil.copy(own, folder)
        yield Path(folder)


def build_module(compiler: Compiler, headers: Path, output: Path) -> None:
    library = Path(nanobind.source_dir())
    shared: Unit = ["-DNB_COMPACT_ASSERTIONS"]
    if HAS_STABLE_ABI:  # Python.h then leaves out stdio.h, which nanobind counts on.
        shared += "-DPy_LIMITED_API=0x030C0000", "-include", "stdio.h"
    for folder in headers, nanobind.include_dir(), library.parent / "ext/robin_map/include":
        shared += "-isystem", folder
    units = compiler.kernels()
    units.append([library / "nb_combined.cpp", "-DNB_BUILD", "-fno-strict-aliasing", *shared])
    for name in "module", "device", "program":
        units.append([SOURCES / f"{name}.cpp", "-Wall", "-Wextra", *shared])
    # Python's own functions are found when the module is loaded.
    lookup = ["-undefined", "dynamic_lookup"] if "macos" in compiler.target else []
    compiler.link(units, output, "-shared", "-Wl,-S", *lookup)


class Hook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        target = os.environ.get("REPRISE_TARGET") or this_machine()
        name = MODULE + (".abi3.so" if HAS_STABLE_ABI else ".so")
        is_editable = version == "editable"
        output = Path(self.root, "src" if is_editable else f"build/{target}", name)
        output.parent.mkdir(parents=True, exist_ok=True)
        for stale in output.parent.glob("_native*.so"):  # A running server keeps its own.
            stale.unlink()
        compiler = Compiler(target)
        with python_headers(Path(sysconfig.get_path("include"))) as headers:
            build_module(compiler, headers, output)
        if not is_editable:
            build_data["force_include"][str(output)] = name
        build_data["pure_python"], build_data["infer_tag"] = False, True
        if target in WHEELS and compiler.is_portable and not sys.abiflags:
            python = f"cp3{sys.version_info.minor}"
            abi = "cp312-abi3" if HAS_STABLE_ABI else f"{python}-{python}"
            build_data["tag"] = f"{abi}-{WHEELS[target]}"
