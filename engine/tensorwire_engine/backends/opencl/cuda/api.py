"""The functions of libcuda that this package calls, each within one device's context."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_uint64
from typing import Any

_OUT_OF_MEMORY, NOT_READY = 2, 600

_I, _P = ctypes.c_int, ctypes.c_void_p  # handles, addresses and sizes are all as wide as a pointer
_QUICK: dict[str, tuple[Any, ...]] = {
    "cuCtxPopCurrent_v2": (_P,),
    "cuCtxPushCurrent_v2": (_P,),
    "cuDeviceGetAttribute": (_P, _I, _I),
    "cuDeviceGetCount": (_P,),
    "cuDeviceGetUuid_v2": (_P, _I),
    "cuEventCreate": (_P, _I),
    "cuEventDestroy_v2": (_P,),
    "cuEventElapsedTime": (_P, _P, _P),
    "cuGetErrorName": (_I, _P),
    "cuGraphAddKernelNode_v2": (_P, _P, _P, _P, _P),
    "cuGraphCreate": (_P, _I),
    "cuGraphDestroy": (_P,),
    "cuGraphExecKernelNodeSetParams_v2": (_P, _P, _P),
    "cuStreamQuery": (_P,),
}
"""These keep the GIL, which can take milliseconds to get back from a busy thread."""
_BLOCKING: dict[str, tuple[Any, ...]] = {
    "cuDevicePrimaryCtxRetain": (_P, _I),
    "cuEventRecord": (_P, _P),
    "cuEventSynchronize": (_P,),
    "cuGraphExecDestroy": (_P,),
    "cuGraphInstantiateWithFlags": (_P, _P, _P),
    "cuGraphLaunch": (_P, _P),
    "cuInit": (_I,),
    "cuLaunchKernel": (_P, *[_I] * 7, _P, _P, _P),
    "cuMemAllocAsync": (_P, _P, _P),
    "cuMemFreeAsync": (_P, _P),
    "cuMemFreeHost": (_P,),
    "cuMemHostAlloc": (_P, _P, _I),
    "cuMemcpyDtoHAsync_v2": (_P, _P, _P, _P),
    "cuMemcpyHtoDAsync_v2": (_P, _P, _P, _P),
    "cuMemsetD8Async": (_P, ctypes.c_ubyte, _P, _P),
    "cuModuleGetFunction": (_P, _P, _P),
    "cuModuleLoadDataEx": (_P, _P, _I, _P, _P),
    "cuModuleUnload": (_P,),
    "cuStreamCreate": (_P, _I),
    "cuStreamDestroy_v2": (_P,),
    "cuStreamSynchronize": (_P,),
}
PROTOTYPES = _QUICK | _BLOCKING

Functions = dict[str, Callable[..., int]]


class CudaError(Exception):
    def __init__(self, routine: str, code: int, name: str) -> None:
        super().__init__(f"{routine} failed: {name}")
        self.routine, self.code = routine, code


class CudaMemoryError(CudaError, MemoryError):
    pass


def load_functions() -> Functions:
    """Raises `OSError` without the library, and `AttributeError` if it is older than CUDA 12."""
    functions: Functions = {}
    for library, prototypes in (ctypes.PyDLL("libcuda.so.1"), _QUICK), (ctypes.CDLL("libcuda.so.1"), _BLOCKING):
        for name, arguments in prototypes.items():
            functions[name] = function = library[name]
            function.argtypes = arguments
    return functions


def call(functions: Functions, routine: str, *arguments: object) -> None:
    if code := functions[routine](*arguments):
        functions["cuGetErrorName"](code, byref(name := ctypes.c_char_p()))
        error = CudaMemoryError if code == _OUT_OF_MEMORY else CudaError
        raise error(routine, code, (name.value or b"%d" % code).decode())


class Context:
    """A device's primary context. It is current only during a call, since the thread may be one of PyTorch's."""

    def __init__(self, functions: Functions, device: int) -> None:
        self._functions = functions
        self._push, self._pop = functions["cuCtxPushCurrent_v2"], functions["cuCtxPopCurrent_v2"]
        call(functions, "cuDevicePrimaryCtxRetain", byref(handle := c_uint64()), device)
        self._handle, self._popped = handle.value, byref(c_uint64())

    def __call__(self, routine: str, *arguments: object) -> None:
        self._push(self._handle)
        try:
            call(self._functions, routine, *arguments)
        finally:
            self._pop(self._popped)

    def make(self, routine: str, *arguments: object) -> int:
        """Calls a routine whose first argument receives a handle or an address."""
        self(routine, byref(made := c_uint64()), *arguments)
        return made.value


class Resource:
    """A handle or an address, which is released with this object."""

    __slots__ = ("_cuda", "_release", "handle")

    def __init__(self, cuda: Context, handle: int, release: str) -> None:
        self._cuda, self.handle, self._release = cuda, handle, release

    def __del__(self) -> None:
        with suppress(CudaError):  # the device is lost, or the process is ending
            self.release()

    def release(self) -> None:
        self._cuda(self._release, self.handle)
