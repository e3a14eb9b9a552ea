"""The passes over a program. `planning.py` runs them in order."""
