"""A detector for each cause of misses. It gathers evidence from a log, and proposes fixes."""
