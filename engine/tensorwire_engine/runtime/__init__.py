"""Runs built primitives: the cache, the memory pool, sessions and streams."""
