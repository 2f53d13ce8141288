"""The APIs that generate text. Each turns its bodies into the engine's one request, and back."""
