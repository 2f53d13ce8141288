"""A LoRA adapter of random weights, for every product of a model's attention and MLPs."""

import json

import numpy as np
from safetensors.numpy import save_file


def write_adapter(folder, llm, seed, rank=16):
    """`llm` must take adapters."""
    rng, tensors = np.random.default_rng(seed), {}
    for module, (outputs, inputs) in llm._processor.adapter_reader.sites.shapes.items():
        for side, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
            weights = rng.standard_normal(shape, np.float32) * np.float32(0.02)
            tensors[f"base_model.model.{module}.lora_{side}.weight"] = weights
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    options = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(options))
    return folder
