"""Models in the transformers format: a folder of config.json, safetensors and tokenizer.json."""
