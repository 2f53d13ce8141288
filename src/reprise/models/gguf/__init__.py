"""Models in llama.cpp's format: one GGUF file, or several that are numbered."""
