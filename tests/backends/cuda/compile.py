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
from reprise.backends.cuda.kernels import linear

capability, shared_bytes, folders = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
kernels, products = {}, set()


def pretend(self, float32):
    self.is_real, self.dtype, self.place = False, torch.bfloat16, torch.device("meta")
    self.api, self.name = torch.cpu, f"sm{capability}"
    self.multiprocessors, self.shared_bytes = 100, shared_bytes


def compile_only(kernel, grid, *arguments, **options):
    if kernel is linear.linear:
        # Of products that differ only in their matrix's size, one is enough.
        kind = *(own is None for own in arguments[3:5]), *arguments[8:]
        if kind in products:
            return
        products.add(kind)
    compiled = kernel.warmup(*arguments, grid=grid, **options, **ops.OPTIONS)
    if compiled.hash not in kernels:
        kernels[compiled.hash] = describe(compiled) | {"dim": options.get("DIM")}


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
device.find_obstacle = lambda float32: None
for folder in folders:
    llm = LLM(folder, device="cuda", load_format="dummy", num_gpu_blocks_override=2**16)
    llm._engine.runner.warm_up()
print(json.dumps(list(kernels.values())))
