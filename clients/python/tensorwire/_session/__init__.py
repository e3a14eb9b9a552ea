"""The public `Session`, and what it offers on top of tensors."""
