"""The public surface may grow, but keeps all that the recorded release had."""

import json
import re
import shlex

import pytest

from reprise import LLM, ModelError
from tests.compatibility import surface
from tests.compatibility.traffic import RELEASE
from tests.processes import run_reprise

RECORDED = (RELEASE / "surface.txt").read_text().splitlines()
VLLM_FLAGS = [shlex.split(line) for line in (RELEASE / "vllm-flags.txt").read_text().splitlines()]


def test_nothing_has_gone(tmp_path):
    assert sorted(set(RECORDED) - surface.describe(tmp_path)) == []


def test_serve_accepts_vllms_flags(tmp_path):
    """They are not in --help. A line is accepted if the only complaint is of the empty folder."""

    def complaint(*flags):
        done = run_reprise("serve", tmp_path, "--port", "0", *flags, check=False)
        return done.stderr.splitlines()[-1]

    flags = [word for line in VLLM_FLAGS for word in line]
    assert complaint(*flags, "--tokenizer", tmp_path) == complaint()


def test_llm_accepts_its_keywords_and_vllms(tmp_path):
    """They are not in its signature. Here too, only the empty folder may be refused."""
    pattern = r"command cache migrate --(\S+) choices: (?!cuda)(.+)"  # It has the engine's flags.
    keywords = [found.groups() for line in RECORDED if (found := re.fullmatch(pattern, line))]
    keywords += json.loads((RELEASE / "llm-keywords.json").read_text()).items()
    keywords += [
        (flag.removeprefix("--").partition("=")[0], values[0] if values else True)
        for flag, *values in VLLM_FLAGS
        if flag.startswith("--") and flag not in ("--hf-token", "--device-memory-utilization")
    ]
    for name, value in keywords:
        with pytest.raises(ModelError, match=re.escape(str(tmp_path))):
            LLM(tmp_path, **{name.replace("-", "_"): value})
