"""LoRA adapters: PEFT's files, and the products of a decoder that they change."""
