"""Records Python functions as programs."""
