"""Blocks beyond the pool: in host memory, on disk, and in Valkey."""
