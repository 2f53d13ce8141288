import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from reprise.models.families.config import FULL, SLIDING

pytestmark = pytest.mark.slow
CACHE = Path(__file__).parents[3] / "build" / "triton"  # Kept between runs.
QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 16384,
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "attention_bias": True,
}
# E4B, with fewer layers and tokens.
GEMMA4 = {
    "model_type": "gemma4_text",
    "vocab_size": 16384,
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "hidden_size_per_layer_input": 256,
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, FULL, FULL],
    "num_kv_shared_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "global_head_dim": 512,
    "final_logit_softcapping": 30,
}
KERNELS = {"linear", "store", "rotate", "attend", "gather"}
KERNELS |= {"embed", "angles", "combine", "select", "draw"}
TARGETS = {80: (163 << 10, "mma"), 90: (227 << 10, "wgmma")}


@pytest.fixture(scope="module")
def compilers(tmp_path_factory):
    models = [tmp_path_factory.mktemp("model") for _ in range(2)]
    for model, config in zip(models, (QWEN3, GEMMA4), strict=True):
        (model / "config.json").write_text(json.dumps(config))
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(CACHE)}
    command = [sys.executable, Path(__file__).with_name("compile.py")]
    return {
        capability: subprocess.Popen(
            [*command, str(capability), str(shared), *models],
            env=environment,
            stdout=subprocess.PIPE,
        )
        for capability, (shared, _) in TARGETS.items()
    }


@pytest.mark.parametrize("capability", TARGETS)
def test_every_kernel_compiles_in_bfloat16_and_fits(compilers, capability):
    kernels = json.loads(compilers[capability].communicate()[0])
    shared_bytes, product = TARGETS[capability]
    assert {kernel["name"] for kernel in kernels} == KERNELS
    assert {kernel["dim"] for kernel in kernels if kernel["name"] == "attend"} == {128, 256, 512}
    for kernel in kernels:
        assert kernel["shared"] <= shared_bytes, kernel
        assert kernel["spilled"] <= 512, kernel  # Bytes. The widest tile spills after its loop.
        assert not kernel["rough"], kernel
        # Law 1 needs all the tiles that a row may meet to use the same kind of instruction.
        own = "mma" if kernel["dim"] == 512 else product
        assert kernel["products"] == [own] * (kernel["name"] in ("linear", "attend")), kernel
