"""Models that give a vector for a text, or a score for a pair of texts."""
