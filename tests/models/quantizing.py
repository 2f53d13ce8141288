"""Quantizing the tiny random models with the formats' own tools.

Each writer also saves, in the folder `unpacked`, a float32 model of what the tool reads back.
"""

import hashlib
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support import altered

CHECKPOINTS = Path(__file__).parent / "checkpoints"  # See make.py there.


def fingerprint(matrix):
    """Most tools unpack to float16. Adding zero makes -0 and 0 one value."""
    return hashlib.sha256((matrix.astype(np.float16) + 0).tobytes()).hexdigest()[:16]


def with_minmax_scales(layer, weight):
    """Calibrates a layer that compressed-tensors has prepared, as its simplest observer would."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, (rows, inputs) = layer.quantization_scheme.weights, weight.shape
    whole = rows if args.strategy == "tensor" else 1, args.group_size or inputs
    down, across = args.block_structure or whole
    padded = torch.nn.functional.pad(weight.data, (0, -inputs % across, 0, -rows % down))
    blocks = padded.unflatten(1, (-1, across)).unflatten(0, (-1, down))
    overall = None
    if hasattr(layer, "weight_global_scale"):
        overall = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max()).data
    numbers = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, overall)
    for name, values in zip(("weight_scale", "weight_zero_point"), numbers, strict=True):
        if (stored := getattr(layer, name, None)) is not None:
            stored.data = values.reshape(stored.shape).to(stored.dtype)


def save_unpacked(folder, original, tensors):
    """Beside a quantized model, its original with these tensors."""
    shutil.copytree(original, folder / "unpacked")
    weights = load_file(original / "model.safetensors") | tensors
    weights = {name: tensor.float().contiguous() for name, tensor in weights.items()}
    save_file(weights, folder / "unpacked" / "model.safetensors")
    return folder


def compressed(original, folder, schemes, ignore=("lm_head",), **options):
    """`schemes` maps each target to a preset of compressed-tensors, or to weights' options."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct

    def scheme(target, given):
        if isinstance(given, str):
            return ct.preset_name_to_scheme(given, [target])
        return ct.QuantizationScheme(targets=[target], weights=given)

    # As in llm-compressor, each expert becomes layers of its own. That is how they are saved.
    model = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    stored = load_file(original / "model.safetensors")
    for name, experts in list(model.named_modules()):
        if f"{name}.0.up_proj.weight" in stored:
            model.set_submodule(name, _separate_experts(name, experts.num_experts, stored))
    groups = {f"group_{n}": scheme(*pair) for n, pair in enumerate(schemes.items())}
    config = ct.QuantizationConfig(config_groups=groups, ignore=list(ignore), **options)
    ct.apply_quantization_config(model, config)
    layers = {
        name: layer for name, layer in model.named_modules() if hasattr(layer, "weight_scale")
    }
    for layer in layers.values():
        with_minmax_scales(layer, layer.weight)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    shutil.copytree(original, folder, dirs_exist_ok=True)
    tensors = {name: tensor.contiguous().clone() for name, tensor in model.state_dict().items()}
    if "lm_head.weight" not in stored:  # It is tied.
        del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return save_unpacked(
        folder, original, {f"{n}.weight": m.weight.data for n, m in layers.items()}
    )


def _separate_experts(at, count, stored):
    def linear(name):
        layer = torch.nn.Linear(*stored[name].shape[::-1], bias=False)
        layer.weight.data = stored[name].float()
        return layer

    names = "gate_proj", "up_proj", "down_proj"
    return torch.nn.ModuleList(
        torch.nn.ModuleDict({name: linear(f"{at}.{number}.{name}.weight") for name in names})
        for number in range(count)
    )


def fp8(original, folder, **options):
    """As transformers quantizes, which is as Qwen and DeepSeek publish."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(**options))
    tensors, unpacked = load_file(original / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith(("_proj.weight", "_proj"))]:
        tensors |= (stored := Fp8Quantize(quantizer).convert({name: tensors[name]}))
        if len(stored) > 1:  # It leaves a matrix that its blocks do not fit.
            unpacked[name] = Fp8Dequantize(quantizer)._dequantize_one(
                *stored.values(), torch.float32
            )
    altered(original, folder, quantization_config=quantizer.quantization_config.to_dict())
    save_file(tensors, folder / "model.safetensors")
    return save_unpacked(folder, original, unpacked)
