"""KV events: telling routers which blocks come and go, as vLLM does."""
