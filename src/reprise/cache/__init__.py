"""The prefix cache: which blocks hold which tokens. Integers and bytes only."""
