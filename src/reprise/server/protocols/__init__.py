"""The APIs that generate text. Each turns a body into a `Request`, and deltas into a reply."""
