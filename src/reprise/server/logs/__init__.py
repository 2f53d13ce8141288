"""Logs of requests: writing our own, and reading those that people have."""
