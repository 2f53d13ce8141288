"""`reprise serve` takes the launch lines in deploy/, and behaves as a container must."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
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
    assert server.exit_on_failure


def test_the_unit_takes_its_model_from_the_config(tmp_path):
    (tmp_path / "config.yaml").write_text(f"model: {MODEL}")
    line = re.search(r"ExecStart=\S+ serve (.*)", (DEPLOY / "reprise.service").read_text())[1]
    model, server, engine = read(line.replace("%d", str(tmp_path)).replace("%S", "/var/lib"))
    assert (model, engine.cache_dir) == (MODEL, "/var/lib/reprise/prefixes")
    assert server.exit_on_failure


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="needs root on Linux")
def test_a_container_stops_while_its_model_loads(tiny, tmp_path):
    os.mkfifo(endless := tmp_path / "prefixes")  # Nobody writes to it, so the start never ends.
    serve = sys.executable, "-m", "reprise", "serve", tiny, "--port", "0", "--warm", endless
    command = "unshare", "--pid", "--kill-child", "--mount-proc", *serve
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as container:
        try:
            assert any("Loading" in line for line in container.stderr)
            (first_process,) = psutil.Process(container.pid).children()
            first_process.terminate()
            assert container.wait(120) == 0
        finally:
            container.kill()
