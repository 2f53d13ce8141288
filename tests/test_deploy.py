"""The launch lines in deploy/ are ones that `reprise serve` takes."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from tests.cli.test_launch_line import read

DEPLOY = Path(__file__).parents[1] / "deploy"
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def in_dockerfile(instruction):
    text = (DEPLOY / "Dockerfile").read_text()
    return json.loads(re.search(rf"^{instruction} (.*)", text, re.MULTILINE)[1])


def in_compose():
    words = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["reprise"]["command"]
    return [re.sub(r"\$\{\w+:-(.*)\}", r"\1", word) for word in words]


def in_kubernetes():
    _, servers = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    return servers["spec"]["template"]["spec"]["containers"][0]["args"]


@pytest.mark.parametrize("arguments", [in_dockerfile("CMD"), in_compose(), in_kubernetes()])
def test_a_container_listens_for_others_and_keeps_its_cache_on_the_volume(arguments):
    model, server, engine = read(shlex.join([*in_dockerfile("ENTRYPOINT")[2:], *arguments]))
    assert (model, engine.cache_dir, server.host) == (MODEL, "/data/prefixes", "0.0.0.0")


def test_the_unit_takes_its_model_from_the_config(tmp_path):
    (tmp_path / "config.yaml").write_text(f"model: {MODEL}")
    line = re.search(r"ExecStart=\S+ serve (.*)", (DEPLOY / "reprise.service").read_text())[1]
    model, _, engine = read(line.replace("%d", str(tmp_path)).replace("%S", "/var/lib"))
    assert (model, engine.cache_dir) == (MODEL, "/var/lib/reprise/prefixes")
