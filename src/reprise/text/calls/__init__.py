"""Tool calls in the notation of each family: reading them, writing them and grammars for them."""
