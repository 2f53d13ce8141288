"""The routes under /v1/cache: explaining, warming, pinning, listing and dropping prefixes."""
