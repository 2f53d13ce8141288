"""Blocks beyond the pool: on disk, and in Valkey."""
