"""From a model's name to its files, its spec and its decoder."""
