"""From a GGUF's metadata to a config in transformers' terms, which a family makes a spec of."""

from reprise.models.gguf.architectures import ARCHITECTURES
from reprise.models.gguf.header import Header, Strings
from reprise.models.gguf.options import Config, Options
from reprise.models.gguf.rope import read_rope


def read_config(header: Header) -> Config:
    """Of an unknown architecture too, as far as it goes. Raises InvalidValue."""
    options = Options(header)
    known = ARCHITECTURES.get(options.architecture)
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    embedding = header.tensors.get("token_embd.weight")
    config = {
        "model_type": known.model_type if known else options.architecture,
        "vocab_size": embedding.rows if embedding else isinstance(tokens, Strings) and tokens.count,
        "hidden_size": options.get("embedding_length"),
        "intermediate_size": options.get("feed_forward_length"),
        "num_hidden_layers": options.layers,
        "num_attention_heads": options.get("attention.head_count"),
        "num_key_value_heads": options.get("attention.head_count_kv"),
        "head_dim": options.get("attention.key_length"),
        "max_position_embeddings": options.get("context_length"),
        "rms_norm_eps": options.get("attention.layer_norm_rms_epsilon"),
        "is_causal": options.get("attention.causal"),
        "final_logit_softcapping": options.get("final_logit_softcapping") or None,
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": options.has("attn_output.bias"),
    }
    if pooling := options.get("pooling_type"):
        config["pooling_type"] = pooling
    if known:
        config |= {"rope_parameters": read_rope(options)} | known.read(options)
    return config
