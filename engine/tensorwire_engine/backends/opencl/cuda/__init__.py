"""Runs the kernels that OpenCL has compiled through NVIDIA's CUDA driver, which replays them as graphs.

An OpenCL launch costs the host about 10 µs, and a graph of dozens costs no more. The two APIs share no memory, so CUDA
also holds the tensors. It needs only the driver's own library.
"""

from .driver import cuda_driver

__all__ = ["cuda_driver"]
