"""Explaining the misses of a running server."""
