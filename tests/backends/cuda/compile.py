"""Compiles what the backend would launch on a GPU of the given capability, and runs nothing.

    python -m tests.backends.cuda.compile CAPABILITY [CASE ...]

A case is a model, as "qwen3" or "qwen3 kv8", or a format and its use, as "Q4_K split". By default
it takes them all. It prints a line of JSON for each kernel, in each of its tiles.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from reprise import LLM
from reprise.backends.base import (
    ExpertWeights,
    FeatureShape,
    KvLayer,
    KvShape,
    LayerNorm,
    Scoring,
    Stack,
)
from reprise.backends.cuda import device, tiles
from reprise.backends.cuda.adapters import CudaAdapters
from reprise.backends.cuda.backend import CudaBackend
from reprise.backends.cuda.packing import Packer
from reprise.backends.cuda.step import Tensor
from reprise.backends.weights import DenseWeight
from reprise.config import EngineConfig
from reprise.engine import loader
from reprise.models.dummy import DummyCheckpoint
from reprise.models.families.config import FULL, RECURRENT, SLIDING
from tests.backends.formats import grouped, of_gguf, shuffled

SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10}
SMALL = {"vocab_size": 16384, "hidden_size": 1024, "intermediate_size": 1024}
SMALL |= {
    "max_position_embeddings": 2048,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
# The heads, states and routers of real models.
MODELS = {
    "qwen3": {"attention_bias": True},
    "gemma4_text": {"hidden_size_per_layer_input": 256, "final_logit_softcapping": 30}
    | {"num_hidden_layers": 3, "layer_types": [SLIDING, FULL, FULL], "num_kv_shared_layers": 1}
    | {"head_dim": 256, "global_head_dim": 512},
    "gemma2": {"head_dim": 128},
    "ministral3": {},
    "gpt_oss": {"num_local_experts": 128, "num_attention_heads": 16, "layer_types": [SLIDING]},
    "qwen3_5_text": {"num_hidden_layers": 2, "layer_types": [RECURRENT, FULL]}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256},
    "deepseek_v3": {"num_key_value_heads": 16, "num_attention_heads": 16}
    | {"first_k_dense_replace": 0, "moe_intermediate_size": 256}
    | {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
    | {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128}
    | {"qk_rope_head_dim": 64, "v_head_dim": 128, "n_shared_experts": 1},
}
GGUF_TYPES = "Q4_0", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "Q2_K", "IQ4_XS", "MXFP4"
FORMATS = {
    "BF16": lambda *shape: DenseWeight("bfloat16", np.zeros(shape, np.uint16)),
    **{name: partial(of_gguf, name) for name in GGUF_TYPES},
    "GPTQ": lambda *shape: shuffled(grouped(*shape)),
    "FP8": partial(grouped, bits=8, coding="e4m3"),
}
USES = "split", "gated", "grouped"
EVERY_CASE = ["pictures", "adapters", *MODELS, *(f"{name} kv8" for name in MODELS)]
EVERY_CASE += [f"{name} {use}" for name in FORMATS for use in USES]


class Unread(DummyCheckpoint):
    def take(self, name, *shape):
        zeros = np.broadcast_to(np.uint16(0), (np.prod(shape[:-1]), shape[-1]))
        return DenseWeight("bfloat16", zeros)


def load(family, **options):
    with tempfile.TemporaryDirectory() as folder:
        config = SMALL | MODELS[family] | {"model_type": family}
        Path(folder, "config.json").write_text(json.dumps(config))
        options |= {"num_gpu_blocks_override": 2**12, "max_model_len": 2048}
        return LLM(folder, device="cuda", load_format="dummy", **options)._engine.runner


def of_model(family, *flags):
    """All but its products. With "kv8", just what touches the cache."""
    wanted = {"store", "store_latent", "rotate", "attend"} if flags else None
    runner = load(family, **{"kv_cache_dtype": "fp8"} if flags else {})
    return lambda name: name != "linear" and (not wanted or name in wanted), runner.warm_up


def of_pictures():
    """Two-way attention in the heads of towers and of Gemma, and what else pictures need."""
    backend = CudaBackend(EngineConfig(), "", None)
    groups = (
        KvShape(1, 12, 64),
        KvShape(1, 16, 72),
        KvShape(1, 16, 128, 2, 1024),
        KvShape(1, 4, 256, 2, 1024),
    )

    def work():
        for group in groups:
            space, width = (
                backend.workspace(group, 64, 16),
                group.heads * group.group * group.head_dim,
            )
            ops, every = space._launcher, space._step.all
            ops.max_rows[every] = 256
            x = Tensor(backend.device.empty(256, width, dtype=torch.float32), every)
            ops.attend(x, KvLayer(group, 0), Scoring(two_way=True))
        ones = np.ones(x.width, "f")
        ops.clamp(
            ops.gelu(ops.gelu(ops.layer_norm(x, LayerNorm(ones, ones, 1e-6)), True), False),
            -1.0,
            1.0,
        )
        ops.feed(x, FeatureShape(x.width, 4), 0)
        ops.angles(ones[:64], axes=np.zeros(64, np.int32))

    return bool, work


def of_adapters():
    runner = load("qwen3")
    ops, every = runner._launcher, runner._step.all
    ops.max_rows[every], adapters = 64, CudaAdapters(runner._device, 1024, [1024, 256, 256], 4, 16)
    x, plus = (
        Tensor(runner._device.empty(64, n, dtype=torch.float32), every) for n in (1024, 1536)
    )
    return bool, partial(ops.adapt, x, adapters, None, plus)


def of_format(name, use):
    runner, make = load("qwen3"), FORMATS[name]
    ops, every, packer = runner._launcher, runner._step.all, Packer(runner._device, False)
    ops.max_rows[every] = 64

    def rows(width, dtype=None):
        return Tensor(runner._device.empty(64, width, dtype=dtype), every)

    def pack(members, outputs, inputs, gate=None):
        stack = Stack([make(16, inputs)] * (outputs // 16), np.zeros(outputs, "f"))
        return packer.pack([stack] * members, gate)

    if use == "split":
        matrix, plus = pack(1, 256, 4096), rows(256, torch.float32)
        return bool, lambda: (ops.linear(rows(4096), matrix, plus=plus), ops.embed(matrix))
    if use == "gated":
        return bool, partial(ops.linear, rows(2816), pack(1, 12288, 2816, "silu"))
    matrices = ExpertWeights(pack(5, 512, 2816, "clamped_silu"), pack(5, 2816, 256))
    choices = rows(4, torch.int32), rows(4, torch.float32)
    return bool, partial(ops.experts, rows(2816), matrices, *choices, None, None)


def describe(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    resources, ptx = dict(re.findall(r"(\w+):(\d+)", usage)), compiled.asm["ptx"]
    arrays = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", ptx)))  # As sines need.
    return {
        "name": compiled.name,
        "shared": compiled.metadata.shared,
        "registers": int(resources["REG"]),
        "spilled": max(0, int(resources["STACK"]) - -(-arrays // 16) * 16),
        "products": sorted(set(re.findall(r"\s(mma|wgmma|tcgen05)\.(?:sync|mma)", ptx))),
        "rough": "sin.approx" in ptx or "cos.approx" in ptx,
        "hash": compiled.hash,
    }


def main(capability, *cases):
    def pretend(self, float32):
        self.is_real = self.checks_at_start = self.multiplies_float32 = False
        self.dtype, self.place, self.api = torch.bfloat16, torch.device("meta"), torch.cpu
        self.name = self.generation = f"sm{capability}"
        self.multiprocessors, self.shared_bytes = 100, SHARED_BYTES[int(capability)]

    def compile_only(kernel, grid, *arguments, **options):
        if is_wanted(kernel.__name__):
            compiled = kernel.warmup(*arguments, grid=grid, **options)
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                print(
                    json.dumps(describe(compiled) | {"case": case, "tile": str(tile)}), flush=True
                )

    def take(candidates):
        nonlocal tile, most
        tile, most = candidates[min(nth, len(candidates) - 1)], max(most, len(candidates))
        return tile

    target = GPUTarget("cuda", int(capability), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: target,
        )
    )
    triton.JITFunction.__getitem__ = lambda kernel, grid: partial(compile_only, kernel, grid)
    device.Device.__init__, device.find_obstacle = pretend, lambda float32: None
    loader.DummyCheckpoint = Unread
    tiles.Tuning.of_product = lambda _, name, rows, candidates: take(candidates)
    tiles.Tuning.of_attention = lambda _, *own: [take(tiles.attention_tiles(*own))] * 2
    seen, tile, others = set(), None, {"pictures": of_pictures, "adapters": of_adapters}
    for case in cases or EVERY_CASE:
        words, most = case.split(), 1
        of_case = of_model if words[0] in MODELS else of_format
        is_wanted, work = others[case]() if case in others else of_case(*words)
        for nth in count():
            work()
            if nth + 1 == most:
                break


if __name__ == "__main__":
    main(*sys.argv[1:])
