"""Embedding and reranking: from texts to vectors and scores, of which none is computed twice."""
