"""The reference engine: NumPy evaluates each sweep, tile by tile. It needs no compiler.

Read `sweeps.py` first, then `tile.py`. Together they define what every back end must compute.
"""

from .device import NumpyDevice, describe

__all__ = ["NumpyDevice", "describe"]
