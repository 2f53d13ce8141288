"""Tiny random pooling models, as sentence-transformers and transformers save them."""

import json
import shutil

from tests.support import disturbed, tiny_config

RERANKING_TEMPLATE = """\
{%- set own = namespace(system="Find what answers it") -%}
{%- for message in messages if message.role == "system" %}{% set own.system = message.content %}
{%- endfor -%}
<|im_start|>system
Say yes or no: does the document fit?<|im_end|>
<|im_start|>user
Task: {{ own.system }}
Query: {{ (messages | selectattr("role", "eq", "query") | first).content }}
Document: {{ (messages | selectattr("role", "eq", "document") | first).content }}<|im_end|>
<|im_start|>assistant
"""


def write_decoder(folder, tokenizer_folder, kind):
    """Qwen3, as an `embedder`, a `judge` that answers yes or no, or a `classifier`."""
    import torch
    import transformers
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    config = tiny_config("qwen3", vocab_size=49152, head_dim=24, num_labels=1, pad_token_id=2)
    auto = {"embedder": "", "judge": "ForCausalLM", "classifier": "ForSequenceClassification"}
    model = getattr(transformers, f"AutoModel{auto[kind]}").from_config(config)
    disturbed(model).save_pretrained(plain := folder / "plain")
    shutil.copy(tokenizer_folder / "tokenizer.json", plain)
    options = json.loads((tokenizer_folder / "tokenizer_config.json").read_text())
    options |= {"chat_template": None if kind == "embedder" else RERANKING_TEMPLATE}
    options |= {"model_max_length": 400, "pad_token": "<|endoftext|>"}
    (plain / "tokenizer_config.json").write_text(json.dumps(options))
    if kind == "embedder":
        parts = (
            modules.Transformer(str(plain)),
            modules.Pooling(72, "lasttoken"),
            modules.Normalize(),
        )
        whole = SentenceTransformer(modules=parts, device="cpu")
    else:
        whole = CrossEncoder(str(plain), device="cpu")
    whole.save_pretrained(str(folder / kind), create_model_card=False)
    return folder / kind


def write_roberta(folder, tokenizer_name, scores=False, pooling="cls"):
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name, model_max_length=700)
    sizes = {"hidden_size": 36, "intermediate_size": 50, "num_attention_heads": 3}
    sizes |= {"num_hidden_layers": 2, "max_position_embeddings": 702, "type_vocab_size": 1}
    config = transformers.XLMRobertaConfig(vocab_size=len(tokenizer), num_labels=1, **sizes)
    auto = transformers.AutoModelForSequenceClassification if scores else transformers.AutoModel
    model = disturbed(auto.from_config(config))
    for name, weight in model.named_parameters():
        if name.endswith("LayerNorm.weight"):
            weight += 1
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    if not scores:
        parts = modules.Transformer(str(folder)), modules.Pooling(36, pooling)
        whole = SentenceTransformer(modules=parts, device="cpu")
        whole.save_pretrained(str(folder := folder / "whole"), create_model_card=False)
    return folder
