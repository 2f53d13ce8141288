"""The Arm kernels, cross-compiled and run under an emulator."""

import shutil
import subprocess
from pathlib import Path

import pytest

from reprise.backends.cpu.backend import KERNEL_VERSION
from tests.backends.test_kernel_version import DIGESTS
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


def results(program, processor):
    command = [EMULATOR, "-L", "/usr/aarch64-linux-gnu", "-cpu", processor, program]
    return [line.split() for line in subprocess.check_output(command, text=True).splitlines()]


@pytest.mark.parametrize(
    ("processor", "expected"), [("neoverse-n1", {"neon", "portable"}), ("cortex-a53", {"portable"})]
)
def test_kernels_are_right_and_rows_are_independent(program, processor, expected):
    lines = results(program, processor)
    assert {line[0] for line in lines} == expected
    for _, precision, kernel, error, rows, _ in lines:
        assert float(error) < TOLERANCES[precision], (precision, kernel)
        assert rows == "equal", (precision, kernel)


def test_neon_gives_the_bits_that_it_always_gave(program):
    """See tests/backends/test_kernel_version.py."""
    for name, precision, kernel, _, _, digest in results(program, "neoverse-n1"):
        if name == "neon":
            assert digest == DIGESTS[f"cpu{KERNEL_VERSION}-neon-{precision}-{kernel}"]
