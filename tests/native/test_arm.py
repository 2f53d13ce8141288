"""The Arm kernels, cross-compiled and run under an emulator."""

import shutil
import subprocess
from pathlib import Path

import pytest

from csrc.build import SOURCES, Compiler
from reprise.backends.cpu.backend import KERNEL_VERSION
from tests.backends.test_kernel_version import DIGESTS
from tests.backends.test_kernels import TOLERANCES

EMULATOR = "qemu-aarch64"
needs_emulator = pytest.mark.skipif(not shutil.which(EMULATOR), reason="needs Debian's qemu-user")
pytestmark = [pytest.mark.slow, needs_emulator]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    compiler, path = Compiler("aarch64-linux-musl"), tmp_path_factory.mktemp("arm") / "check"
    compiler.link(
        [*compiler.kernels(), [Path(__file__).parent / "check.cpp", f"-I{SOURCES}"]], path
    )
    return path


def results(program, processor):
    command = [EMULATOR, "-cpu", processor, program]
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
