"""Makes the tensor maps through which Hopper's copy engine (TMA) fetches a matrix: see kernels/tensor_map.cl."""

from __future__ import annotations

import struct
from typing import NamedTuple, cast

from ...compiler.device import Device, Memory
from ...core.lru import LRU
from .binaries import KernelCache, kernel_file
from .driver import Command, KernelQueue, Source

_MATRIX = struct.Struct("IIIQ")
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
    def __init__(self, device: Device, kernel_cache: KernelCache) -> None:
        self._device, self._kernel_cache = device, kernel_cache
        self._buffers: LRU[TensorMap, Memory] = LRU(_CAPACITY)

    def buffer(self, map: TensorMap) -> Memory:
        """The map in device memory, ready for any queue."""
        return self._buffers.get_or_make(map, lambda: self._written(map))

    def _written(self, map: TensorMap) -> Memory:
        kernel = self._kernel_cache.kernel(Source("tensor_map", kernel_file("tensor_map"), 1, _MATRIX.size)).result()
        buffer = self._device.allocate(_MAP_BYTES)
        with self._device.queue() as queue:
            queue.clear(buffer, _MAP_BYTES)
            cast(KernelQueue, queue).launch(Command(kernel, 1, 1, (), _MATRIX.pack(*map)), [buffer])
            queue.finish()
        return buffer
