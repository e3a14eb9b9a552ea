"""Tensors, streams and primitives as the client sees them."""
