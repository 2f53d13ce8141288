"""The HTTP server: several protocols over one engine."""
