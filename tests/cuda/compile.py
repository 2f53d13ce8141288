"""Compiles all that the backend would launch on a GPU of the given capability, and runs nothing."""

import json
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from reprise import LLM
from reprise.backends.cuda import device, ops

folder, capability, shared_bytes = sys.argv[1], *map(int, sys.argv[2:])
kernels = {}


def pretend(self, float32):
    self.is_real, self.dtype, self.place = False, torch.bfloat16, torch.device("meta")
    self.api, self.name = torch.cpu, f"sm{capability}"
    self.multiprocessors, self.shared_bytes = 100, shared_bytes


def compile_only(kernel, grid, *arguments, **options):
    compiled = kernel.warmup(*arguments, grid=grid, **options, **ops.OPTIONS)
    kernels[compiled.hash] = compiled


def describe(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    resources = dict(word.split(":") for word in usage.split() if word.count(":") == 1)
    words = compiled.asm["ptx"].split()
    return {
        "name": compiled.name,
        "shared": compiled.metadata.shared,
        "registers": int(resources["REG"]),
        "spilled": int(resources["STACK"]),
        "products": sorted({w.split(".")[0] for w in words if w.startswith(("mma.", "wgmma.mma"))}),
        "rough": any(word.startswith(("sin.approx", "cos.approx")) for word in words),
    }


triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
)
device.Device.__init__, ops.launch = pretend, compile_only
llm = LLM(folder, device="cuda", load_format="dummy", num_gpu_blocks_override=2**16)
llm._engine.runner.warm_up()
print(json.dumps(list(map(describe, kernels.values()))))
