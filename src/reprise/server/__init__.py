"""The HTTP server: one file for each protocol, over one engine."""
