"""Opens an OpenCL device through CUDA, and holds its memory and kernels there."""

from __future__ import annotations

import ctypes
import logging
from collections.abc import Hashable, Sequence
from ctypes import byref
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from ....compiler.concurrency import Footprints
from ....compiler.device import Launch, Replay
from ....core.dtypes import Array
from ....core.lru import LRU
from ..driver import Driver, Failure, Source
from ..ptx import binary_of, completed, for_cuda, nvidia_generation
from ..replay import opencl_function
from .api import Context, CudaError, CudaMemoryError, Functions, Resource, call, load_functions
from .graphs import GraphReplay, Graphs
from .stream import Stream

_log = logging.getLogger("tensorwire")

_GENERATION = 90  # on others, CUDA would refuse the large tiles' static local memory
_MOST_GRAPHS = 1024
_FEWEST_LAUNCHES = 4  # fewer are quicker to launch than a graph is to update
_CL_DEVICE_UUID, _UUID_BYTES = 0x106A, 16
_MEMORY_POOLS_SUPPORTED = 115
_ERROR_LOG, _ERROR_LOG_BYTES = 5, 6


class _Kernel(NamedTuple):
    function: int
    library: Resource


class _Allocator:
    """CUDA's stream-ordered allocator, on an idle stream. A plain `cuMemFree` waits for every session's kernels."""

    def __init__(self, cuda: Context) -> None:
        self._cuda, self._stream = cuda, Stream(cuda)

    def allocate(self, size: int, contents: bytes = b"") -> Resource:
        cuda, stream = self._cuda, self._stream.handle
        memory = Resource(cuda, cuda.make("cuMemAllocAsync", size, stream), self._free)
        if contents:
            cuda("cuMemcpyHtoDAsync_v2", memory.handle, contents, size, stream)
        cuda("cuStreamSynchronize", stream)
        return memory

    def _free(self, address: int) -> None:
        self._cuda("cuMemFreeAsync", address, self._stream.handle)
        self._cuda("cuStreamSynchronize", self._stream.handle)  # which gives the memory back to the system


class CudaDriver(Driver):
    overlaps_launches = True

    def __init__(self, cuda: Context) -> None:
        self._cuda = cuda
        self._allocator = _Allocator(cuda)
        self._graphs: LRU[Hashable, Graphs] = LRU(_MOST_GRAPHS)

    def allocate(self, size: int) -> Resource:
        return self._allocator.allocate(size)

    def constant(self, data: bytes) -> Resource:
        return self._allocator.allocate(len(data), data)

    def pin(self, size: int) -> Array:
        memory = Resource(self._cuda, self._cuda.make("cuMemHostAlloc", size, 0), "cuMemFreeHost")
        pinned: Any = (ctypes.c_uint8 * size).from_address(memory.handle)
        pinned.memory = memory
        return np.frombuffer(pinned, np.uint8)

    def queue(self, profiling: bool) -> Stream:
        return Stream(self._cuda)

    def load(self, program: cl.Program, source: Source) -> _Kernel:
        """As a library: compiling a module would hold the context's lock, and stall every session's launches."""
        cuda = self._cuda
        ptx, log = for_cuda(completed(binary_of(program), source.resident)), ctypes.create_string_buffer(4096)
        options = (ctypes.c_int * 2)(_ERROR_LOG, _ERROR_LOG_BYTES), (ctypes.c_uint64 * 2)(ctypes.addressof(log), 4096)
        try:
            handle = cuda.make("cuLibraryLoadData", ptx, *options, 2, None, None, 0)
            library = Resource(cuda, handle, "cuLibraryUnload", needs=log)
            kernel = cuda.make("cuLibraryGetKernel", handle, source.name.encode())
            return _Kernel(cuda.make("cuKernelGetFunction", kernel), library)
        except CudaError as error:
            error.args = (f"{error}\n{log.value.decode(errors='replace')}",)
            raise

    def replay(self, launches: Sequence[Launch], footprints: Footprints) -> Replay:
        if len(launches) < _FEWEST_LAUNCHES:
            return Replay(launches)
        return GraphReplay(launches, footprints, self._cuda, self._graphs)

    def failure(self, error: Exception) -> Failure | None:
        if isinstance(error, CudaError):
            return Failure(error.routine, isinstance(error, CudaMemoryError))
        return super().failure(error)


def cuda_driver(device: cl.Device) -> CudaDriver | None:
    """None unless this is a Hopper GPU that CUDA can open too."""
    if nvidia_generation(device) != _GENERATION:
        return None
    try:
        functions = load_functions()
        return CudaDriver(Context(functions, _ordinal(functions, _uuid(device))))
    except (OSError, AttributeError, LookupError, CudaError) as error:
        _log.warning("CUDA cannot open %s, so OpenCL launches its kernels, more slowly: %s", device.name, error)
        return None


def _uuid(device: cl.Device) -> bytes:
    """pyopencl has no query for it."""
    address, uuid = ctypes.c_void_p, ctypes.create_string_buffer(_UUID_BYTES)
    query = ctypes.CFUNCTYPE(ctypes.c_int, address, ctypes.c_uint, address, address, address)
    query(opencl_function("clGetDeviceInfo"))(device.int_ptr, _CL_DEVICE_UUID, _UUID_BYTES, uuid, None)
    return uuid.raw


def _ordinal(functions: Functions, uuid: bytes) -> int:
    count, has_pools, found = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(_UUID_BYTES)
    call(functions, "cuInit", 0)
    call(functions, "cuDeviceGetCount", byref(count))
    for device in range(count.value):
        call(functions, "cuDeviceGetUuid_v2", found, device)
        call(functions, "cuDeviceGetAttribute", byref(has_pools), _MEMORY_POOLS_SUPPORTED, device)
        if found.raw == uuid and has_pools:
            return device
    raise LookupError("no device with its UUID has a stream-ordered allocator")
