"""What the build needs of the machine that it runs on."""

from pathlib import Path

import pytest

from csrc.build import WHEELS, Compiler, python_headers

SYSTEMS = [path.parent for path in Path("/usr/include").glob("python3*/Python.h")]


@pytest.mark.slow
@pytest.mark.skipif(not SYSTEMS, reason="needs Debian's python3-dev")
@pytest.mark.parametrize("target", WHEELS)
def test_the_systems_own_python_has_headers_for_every_target(target, tmp_path):
    (source := tmp_path / "unit.cpp").write_text("#include <Python.h>")
    with python_headers(SYSTEMS[0]) as headers:
        Compiler(target).run(source, "-isystem", headers, "-c", "-o", tmp_path / "unit.o")
    assert (tmp_path / "unit.o").stat().st_size


def test_a_python_without_headers_is_told_where_to_get_them(tmp_path):
    with pytest.raises(SystemExit, match="Install python3-dev"), python_headers(tmp_path):
        pass
