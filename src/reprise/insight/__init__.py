"""Finding out how well a cache does, and would do."""
