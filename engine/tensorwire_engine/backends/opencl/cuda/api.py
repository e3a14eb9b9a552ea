"""The functions of libcuda that this package calls, each within one device's context."""

from __future__ import annotations

import ctypes
import weakref
from array import array
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_uint64
from typing import Any

from ..native import native_function

_OUT_OF_MEMORY, NOT_READY = 2, 600
CALL_WORDS = 5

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
    "cuGraphAddDependencies": (_P, _P, _P, _P),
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
    "cuKernelGetFunction": (_P, _P),
    "cuLaunchHostFunc": (_P, _P, _P),
    "cuLaunchKernel": (_P, *[_I] * 7, _P, _P, _P),
    "cuLibraryGetKernel": (_P, _P, _P),
    "cuLibraryLoadData": (_P, _P, _P, _P, _I, _P, _P, _I),
    "cuLibraryUnload": (_P,),
    "cuMemAllocAsync": (_P, _P, _P),
    "cuMemFreeAsync": (_P, _P),
    "cuMemFreeHost": (_P,),
    "cuMemHostAlloc": (_P, _P, _I),
    "cuMemcpyDtoHAsync_v2": (_P, _P, _P, _P),
    "cuMemcpyHtoDAsync_v2": (_P, _P, _P, _P),
    "cuMemsetD8Async": (_P, ctypes.c_ubyte, _P, _P),
    "cuStreamCreate": (_P, _I),
    "cuStreamDestroy_v2": (_P,),
    "cuStreamSynchronize": (_P,),
}
PROTOTYPES = _QUICK | _BLOCKING

Functions = dict[str, Any]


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
        raise _error(functions, routine, code)


def _error(functions: Functions, routine: str, code: int) -> CudaError:
    functions["cuGetErrorName"](code, byref(name := ctypes.c_char_p()))
    error = CudaMemoryError if code == _OUT_OF_MEMORY else CudaError
    return error(routine, code, (name.value or b"%d" % code).decode())


class Context:
    """A device's primary context. It is current only during a call, since the thread may be one of PyTorch's."""

    def __init__(self, functions: Functions, device: int) -> None:
        self.functions = functions
        self._push, self._pop = functions["cuCtxPushCurrent_v2"], functions["cuCtxPopCurrent_v2"]
        call(functions, "cuDevicePrimaryCtxRetain", byref(handle := c_uint64()), device)
        self._handle, self._popped = handle.value, byref(c_uint64())
        self.addresses = {name: ctypes.cast(own, _P).value or 0 for name, own in functions.items()}
        self._native_calls = native_function(__package__, "calls", 2)

    def __call__(self, routine: str, *arguments: object) -> None:
        self._push(self._handle)
        try:
            code = self.functions[routine](*arguments)
        finally:
            self._pop(self._popped)
        if code:
            raise _error(self.functions, routine, code)

    def call_all(self, calls: array[int]) -> None:
        """Makes calls of `CALL_WORDS` each, an address and arguments, and gives up the GIL only once for them all.

        If one fails, only it and the later ones are left in `calls`.
        """
        self._push(self._handle)
        try:
            index, code = divmod(self._native_calls(calls.buffer_info()[0], len(calls) // CALL_WORDS), 2**32)
        finally:
            self._pop(self._popped)
        del calls[: index * CALL_WORDS if code else None]
        if code:
            raise _error(self.functions, next(name for name, own in self.addresses.items() if own == calls[0]), code)

    def make(self, routine: str, *arguments: object) -> int:
        """Calls a routine whose first argument receives a handle or an address."""
        self(routine, byref(made := c_uint64()), *arguments)
        return made.value


class Resource:
    """A handle or an address, which is released with this object."""

    __slots__ = ("__weakref__", "handle")

    def __init__(self, cuda: Context, handle: int, release: str | Callable[[int], None], needs: object = None) -> None:
        """What it `needs` is released only after it, even if both become garbage in one cycle."""
        self.handle = handle
        weakref.finalize(self, _release, cuda, handle, release, needs).atexit = False


def _release(cuda: Context, handle: int, release: str | Callable[[int], None], _needs: object) -> None:
    with suppress(CudaError):  # the device is lost
        cuda(release, handle) if isinstance(release, str) else release(handle)
