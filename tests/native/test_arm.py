"""The Arm kernels, cross-compiled and run under an emulator."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.backends.test_kernels import TOLERANCES

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
BUILD = Path(__file__).parents[2] / "build" / "arm"  # Kept between runs.
needs_tools = pytest.mark.skipif(
    not all(map(shutil.which, (COMPILER, EMULATOR, "cmake"))),
    reason="needs Debian's g++-aarch64-linux-gnu, qemu-user and cmake",
)
pytestmark = [pytest.mark.slow, needs_tools]


@pytest.fixture(scope="module")
def program():
    settings = ["SYSTEM_NAME=Linux", "SYSTEM_PROCESSOR=aarch64", f"CXX_COMPILER={COMPILER}"]
    options = [f"-DCMAKE_{setting}" for setting in settings] + ["-DREPRISE_WERROR=ON"]
    subprocess.run(["cmake", "-S", Path(__file__).parent, "-B", BUILD, *options], check=True)
    subprocess.run(["cmake", "--build", BUILD, "--parallel", "2"], check=True)
    return BUILD / "check"


@pytest.mark.parametrize(
    ("processor", "expected"), [("neoverse-n1", {"neon", "portable"}), ("cortex-a53", {"portable"})]
)
def test_kernels_are_right_and_rows_are_independent(program, processor, expected):
    command = [EMULATOR, "-L", "/usr/aarch64-linux-gnu", "-cpu", processor, program]
    lines = [line.split() for line in subprocess.check_output(command, text=True).splitlines()]
    assert {line[0] for line in lines} == expected
    for _, precision, kernel, error, rows in lines:
        assert float(error) < TOLERANCES[precision], (precision, kernel)
        assert rows == "equal", (precision, kernel)
