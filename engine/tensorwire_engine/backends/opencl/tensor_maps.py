"""Makes the tensor maps through which Hopper's copy engine (TMA) fetches a matrix: see kernels/tensor_map.cl."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyopencl as cl

from ...core.cached import cached_property
from ...core.lru import LRU
from .binaries import KernelCache, Source, kernel_file

_MAP_BYTES = 128
_CAPACITY = 4096


class TensorMap(NamedTuple):
    """A matrix with contiguous rows, which is fetched in boxes of 128 bytes by `box_rows`. Outside it lie zeros."""

    row_bytes: int
    rows: int
    box_rows: int
    pitch: int
    """The bytes from one row to the next: a multiple of 16."""


class TensorMaps:
    def __init__(self, context: cl.Context, kernel_cache: KernelCache) -> None:
        self._context, self._kernel_cache = context, kernel_cache
        self._buffers: LRU[TensorMap, cl.Buffer] = LRU(_CAPACITY)

    def buffer(self, map: TensorMap) -> cl.Buffer:
        """The map in device memory, ready for any queue."""
        return self._buffers.get_or_make(map, lambda: self._written(map))

    @cached_property
    def _queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self._context)

    def _written(self, map: TensorMap) -> cl.Buffer:
        kernel, lock, _ = self._kernel_cache.kernel(Source("tensor_map", kernel_file("tensor_map"), 1, 0)).result()
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        buffer = cl.Buffer(self._context, flags, hostbuf=np.zeros(_MAP_BYTES, np.uint8))
        with lock:
            kernel.set_args(buffer, *np.array(map[:3], np.uint32), np.uint64(map.pitch))
            written = cl.enqueue_nd_range_kernel(self._queue, kernel, (1,), (1,))
        written.wait()
        return buffer
