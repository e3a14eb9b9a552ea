"""The CPU engine: compiled code runs sweeps tile by tile, in cache, on a pool of threads."""

from .device import CpuDevice, describe

__all__ = ["CpuDevice", "describe"]
