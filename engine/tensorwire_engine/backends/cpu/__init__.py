"""The CPU engine: compiled loops run sweeps tile by tile, in cache, on a pool of threads."""

from .device import CpuDevice, describe

__all__ = ["CpuDevice", "describe"]
