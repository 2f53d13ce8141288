"""The kernels, in each of their tiles, compiled in bfloat16 for each generation of GPU.

Every format in every use takes five minutes for each GPU, so here they take turns. After a change
to the products, compile them all: python -m tests.backends.cuda.compile CAPABILITY
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.cuda.compile import FORMATS, MODELS, SHARED_BYTES, USES

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[3]
CACHE = ROOT / "build" / "triton"  # Kept between runs.
KERNELS = {"linear", "group", "top_k", "weigh", "mix", "convolve", "recur", "gate_heads", "draw"}
KERNELS |= {"store", "store_latent", "rotate", "grow", "attend", "gather"}
KERNELS |= {"embed", "angles", "combine", "select", "feed", "layer_norm", "pointwise"}
PRODUCTS = {80: "mma", 89: "mma", 90: "wgmma", 100: "tcgen05"}


@pytest.mark.parametrize(("turn", "capability"), list(enumerate(SHARED_BYTES)))
def test_every_kernel_compiles_and_fits_without_spilling(turn, capability):
    formats = ["BF16", *list(FORMATS)[1:][turn :: len(SHARED_BYTES)]]
    cases = [*MODELS, "pictures", "adapters", "qwen3 kv8", "gemma4_text kv8", "deepseek_v3 kv8"]
    cases += [f"{name} {USES[(turn + nth) % len(USES)]}" for nth, name in enumerate(formats)]
    lines = subprocess.check_output(
        [sys.executable, "-m", "tests.backends.cuda.compile", str(capability), *cases],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(CACHE)},
        cwd=ROOT,
    )
    kernels = list(map(json.loads, lines.splitlines()))
    assert {kernel["name"] for kernel in kernels} >= KERNELS
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_BYTES[capability], kernel
        # Except on Hopper, the widest tile of two-way attention is up to four registers short.
        assert kernel["spilled"] <= 16 * (kernel["case"] == "pictures" and capability != 90), kernel
        assert not kernel["rough"], kernel
        assert len(kernel["products"]) == (kernel["name"] in ("linear", "attend")), kernel
        # A product's tiles are likeliest to agree if they all use one kind of instruction.
        assert kernel["name"] != "linear" or kernel["products"] == [PRODUCTS[capability]], kernel
