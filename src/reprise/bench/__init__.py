"""Timing prefix workloads against OpenAI-compatible servers."""
