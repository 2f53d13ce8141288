"""Write a Q4_K_M file of Llama-3.1-8B's shape with random weights, to time without a download.

    python benchmarks/random_gguf.py SMALL.gguf OUT.gguf

SMALL.gguf is any Q4_K_M file of the Llama family. It lends its tokenizer, and blocks to draw from.
"""

import argparse

import gguf
import numpy as np

LAYERS, HIDDEN, MLP, HEADS, KV_HEADS, VOCABULARY = 32, 4096, 14336, 32, 8, 128256
Q4_K, Q6_K = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K


def matrices():
    """Names, rows, columns and types. Like llama-quantize, it gives half the layers more bits."""
    yield "token_embd", VOCABULARY, HIDDEN, Q4_K
    yield "output", VOCABULARY, HIDDEN, Q6_K
    keys = HIDDEN // HEADS * KV_HEADS
    for layer in range(LAYERS):
        is_outer = not LAYERS // 8 <= layer < LAYERS * 7 // 8
        finer = Q6_K if is_outer or (layer - LAYERS // 8) % 3 == 2 else Q4_K
        yield f"blk.{layer}.attn_q", HIDDEN, HIDDEN, Q4_K
        yield f"blk.{layer}.attn_k", keys, HIDDEN, Q4_K
        yield f"blk.{layer}.attn_v", keys, HIDDEN, finer
        yield f"blk.{layer}.attn_output", HIDDEN, HIDDEN, Q4_K
        yield f"blk.{layer}.ffn_gate", MLP, HIDDEN, Q4_K
        yield f"blk.{layer}.ffn_up", MLP, HIDDEN, Q4_K
        yield f"blk.{layer}.ffn_down", HIDDEN, MLP, finer


def add_metadata(writer, small):
    writer.add_block_count(LAYERS)
    writer.add_context_length(131072)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(MLP)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500000)
    for name, field in small.fields.items():
        if name.startswith("tokenizer."):
            value = field.contents()
            if name == gguf.Keys.Tokenizer.LIST:
                value += [f"[PAD{token}]" for token in range(len(value), VOCABULARY)]
            elif name == gguf.Keys.Tokenizer.TOKEN_TYPE:
                value += [gguf.TokenType.UNUSED.value] * (VOCABULARY - len(value))
            writer.add_key_value(name, value, *field.types)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("small")
    parser.add_argument("out")
    arguments = parser.parse_args()
    small, rng = gguf.GGUFReader(arguments.small), np.random.default_rng(0)
    writer = gguf.GGUFWriter(arguments.out, "llama")
    add_metadata(writer, small)

    blocks = {t.tensor_type: t.data for t in small.tensors}
    for name, rows, columns, kind in matrices():
        codes, size = gguf.GGML_QUANT_SIZES[kind]
        drawn = rng.choice(blocks[kind].reshape(-1, size), rows * columns // codes)
        writer.add_tensor(f"{name}.weight", drawn.reshape(rows, -1), raw_dtype=kind)
    norms = [f"blk.{layer}.{part}_norm" for layer in range(LAYERS) for part in ("attn", "ffn")]
    for name in ("output_norm", *norms):
        writer.add_tensor(f"{name}.weight", np.full(HIDDEN, 0.1, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
