"""Runs first in each interpreter that a test starts: conftest.py puts this folder on `PYTHONPATH`."""

import gc

gc.set_threshold(50_000)  # at Python's 700, collections during imports take a fifth of a short script's time
