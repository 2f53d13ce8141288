"""The APIs. Each turns a body into a `Request`, and deltas into a reply."""
