import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# Qwen3 has every kernel's every branch but the biases.
CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 16384,
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "attention_bias": True,
}
KERNELS = {"embed", "angles", "norm", "linear", "store", "attend", "gather", "select", "draw"}
TARGETS = {80: (163 << 10, "mma"), 90: (227 << 10, "wgmma")}


@pytest.fixture(scope="module")
def compilers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)}
    command = [sys.executable, Path(__file__).with_name("compile.py"), folder]
    return {
        capability: subprocess.Popen(
            [*command, str(capability), str(shared)], env=environment, stdout=subprocess.PIPE
        )
        for capability, (shared, _) in TARGETS.items()
    }


@pytest.mark.parametrize("capability", TARGETS)
def test_every_kernel_compiles_in_bfloat16_and_fits(compilers, capability):
    kernels = json.loads(compilers[capability].communicate()[0])
    shared_bytes, product = TARGETS[capability]
    assert {kernel["name"] for kernel in kernels} == KERNELS
    for kernel in kernels:
        assert kernel["shared"] <= shared_bytes, kernel
        assert kernel["spilled"] <= 512, kernel  # Bytes. The widest tile spills after its loop.
        assert not kernel["rough"], kernel
        # Law 1 needs every tile to use the same kind of instruction.
        assert kernel["products"] == [product] * (kernel["name"] in ("linear", "attend")), kernel
