"""Adapters as PEFT saves them, and PEFT as the judge of their logprobs."""

import numpy as np

from reprise import LoRARequest
from tests.support import greedy


def write_adapter(folder, base, seed=0, strength=0.5, **options):
    """Every weight is random, so each one matters."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 5, "lora_alpha": 7, "target_modules": "all-linear"} | options)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype="float32"), config)
    for name, weight in model.requires_grad_(False).named_parameters():
        if "lora_B" in name:
            weight.normal_(0, strength * weight.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    return LoRARequest(folder.name, 1, str(folder))


def of_peft(base, adapter, prompt):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    options = {"experts_implementation": "eager", "attn_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(base, dtype="float32", **options)
    with torch.no_grad():
        logits = PeftModel.from_pretrained(model, adapter.path)(torch.tensor([prompt])).logits
    return logits[0, :-1].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]].numpy()


def logprobs(llm, adapter, prompt):
    params = greedy(1, prompt_logprobs=0)
    (result,) = llm.generate([prompt], params, use_tqdm=False, lora_request=adapter)
    rows = zip(prompt, result.prompt_logprobs, strict=True)
    return np.array([row[token].logprob for token, row in rows if row])
