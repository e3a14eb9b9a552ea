import time

STARTED = time.monotonic()
"""Before PyTorch is imported, which counts against `--seconds`."""
