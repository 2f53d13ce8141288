"""Constrained decoding, for structured outputs and required tool calls."""
