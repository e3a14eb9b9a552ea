"""Reads Hugging Face folders, and writes their models as programs. It needs no PyTorch, and runs none of their code."""
