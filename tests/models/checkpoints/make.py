"""Made the checkpoints beside it, with tools that are too heavy or too old for the tests' set-up.

    python -m tests.models.checkpoints.make NAME...

It ran with GPTQModel 7.7.0, AutoAWQ 0.2.9, nvidia-modelopt 0.49.0 and compressed-tensors 0.10.2,
whose successors no longer write act-order. unpacked.json has a hash of each matrix, as the tool
itself unpacks it.
"""

import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.models.quantizing import CHECKPOINTS, fingerprint, with_minmax_scales
from tests.support import SMALL, tokens, write_model

SIZES = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 1, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "tie_word_embeddings": True, "use_sliding_window": False}
SAMPLES = [torch.tensor([tokens(64, seed)]) for seed in range(8)]


def linears(model):
    found = model.model.named_modules(prefix="model")
    return {name: layer for name, layer in found if name.endswith("_proj")}


def gptq(original, folder, **options):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    AutoTokenizer.from_pretrained(SMALL).save_pretrained(original)
    config = QuantizeConfig(device="cpu", offload_to_disk=False, **{"group_size": 16} | options)
    model = GPTQModel.load(str(original), config, dtype=torch.float16)
    samples = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in SAMPLES]
    model.quantize(samples, backend=BACKEND.TORCH)
    model.save(str(folder))
    loaded = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16)
    return {name: layer.dequantize_weight().T for name, layer in linears(loaded.model).items()}


def awq(original, folder):
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model, config = AutoModelForCausalLM.from_pretrained(original), AwqConfig(q_group_size=16)
    quantizer, unpacked = object.__new__(AwqQuantizer), {}
    quantizer.w_bit, quantizer.group_size, quantizer.zero_point = 4, 16, True
    for name, layer in linears(model).items():
        layer.weight.data, scales, zeros = quantizer.pseudo_quantize_tensor(layer.weight.data)
        scales, zeros = scales.T.contiguous(), zeros.T.contiguous()
        packed = WQLinear_GEMM.from_linear(layer, 4, 16, scales=scales, zeros=zeros)
        model.set_submodule(name, packed)
        unpacked[name] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 16).T
    model.config.quantization_config = config.to_transformers_dict()
    model.save_pretrained(folder)
    return unpacked


def modelopt(original, folder, recipe):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = AutoModelForCausalLM.from_pretrained(original)
    shapes = {name: layer.weight.shape for name, layer in linears(model).items()}
    config = mtq.update_quant_cfg_with_kv_cache_quant(
        getattr(mtq, recipe), mtq.FP8_KV_CFG["quant_cfg"]
    )
    mtq.quantize(model, config, lambda model: [model(ids) for ids in SAMPLES])
    export_hf_checkpoint(model, export_dir=folder)
    stored = load_file(folder / "model.safetensors")

    def unpack(name, shape):
        codes, scale, second = (stored.get(f"{name}.weight{x}") for x in ("", "_scale", "_scale_2"))
        if second is None:
            return from_quantized_weight(codes, scale, "fp8", torch.float32)
        tensor = NVFP4QTensor(shape, torch.float32, codes)
        return tensor.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})

    return {name: unpack(name, shape) for name, shape in shapes.items()}


def act_order(original, folder):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    weights = {"num_bits": 4, "group_size": 16, "actorder": "group"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    model = AutoModelForCausalLM.from_pretrained(original)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in linears(model).values():
        # As in a real run, layers that have the same input have the same order.
        order = torch.randperm(layer.in_features, generator=torch.Generator().manual_seed(0))
        layer.weight_g_idx.data = (order // 16).int()
        with_minmax_scales(layer, layer.weight[:, layer.weight_g_idx.argsort()])
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    model.save_pretrained(folder, state_dict=compressor.compress(model))
    compressor.update_config(folder)
    schemes = {name: layer.quantization_scheme for name, layer in linears(model).items()}
    unpacked = compressor.quantization_compressor.decompress(folder, names_to_scheme=schemes)
    return {name: tensors["weight"] for name, tensors in unpacked}


RECIPES = {
    "gptq-4-act-order": partial(gptq, bits=4, sym=True, desc_act=True),
    "gptq-4-zeros": partial(gptq, bits=4, sym=False, desc_act=False),
    "gptq-3-act-order-zeros": partial(gptq, bits=3, sym=False, desc_act=True),
    "gptq-v2-mixed": partial(
        gptq,
        bits=8,
        sym=False,
        group_size=-1,
        act_group_aware=False,
        format="gptq_v2",
        dynamic={r".*\.(gate|up)_proj": {"bits": 2, "group_size": 16}},
    ),
    "awq": awq,
    "modelopt-fp8": partial(modelopt, recipe="FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": partial(modelopt, recipe="NVFP4_DEFAULT_CFG"),
    "compressed-act-order": act_order,
}

if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            original = write_model(Path(scratch, "original"), "qwen2", dtype="float16", **SIZES)
            unpacked = RECIPES[name](original, made := Path(scratch, "made"))
            (folder := CHECKPOINTS / name).mkdir(exist_ok=True)
            for pattern in ("config.json", "*quant*config.json", "model.safetensors"):
                for path in made.glob(pattern):
                    shutil.copyfile(path, folder / path.name)
        hashes = {
            f"{n}.weight": fingerprint(w.detach().float().numpy()) for n, w in unpacked.items()
        }
        (folder / "unpacked.json").write_text(json.dumps(hashes, indent=2) + "\n")
