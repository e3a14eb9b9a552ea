"""Enqueues a primitive's kernels from the native loop in replay.ll, which takes neither the GIL nor an event for each.

Each kernel launch is a row of 64-bit words: a head of seven, the slots of its buffers, the handles of its constant
buffers, and its table if that is passed by value.
"""

from __future__ import annotations

import ctypes
import sys
import threading
from array import array
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import pyopencl as cl

from ...compiler.device import Halt, Launch, Replay
from .launches import KernelLaunch
from .native import native_function
from .queue import OpenClKernel

_NO_ROW = -1


class NativeLoop:
    def __init__(self) -> None:
        self.run = native_function(__package__, "replay", 4)
        self.driver_functions = [opencl_function(name) for name in ("clSetKernelArg", "clEnqueueNDRangeKernel")]
        self._lock = threading.Lock()
        self._twins: WeakKeyDictionary[object, tuple[cl.Kernel, array[int]]] = WeakKeyDictionary()

    def twin_of(self, kernel: OpenClKernel) -> tuple[int, int]:
        """The handle of a second kernel object with the same code, and the address of the word that locks it.

        The loop cannot take Python's lock on the first one's arguments. Both live as long as `kernel` does.
        """
        with self._lock:
            if (twin := self._twins.get(kernel.lock)) is None:
                copy = cl.Kernel(kernel.program, kernel.compiled.function_name)
                twin = self._twins[kernel.lock] = copy, array("q", [0])
        return twin[0].int_ptr, twin[1].buffer_info()[0]


def opencl_function(name: str) -> int:
    """The address of the one that pyopencl calls. This prefers a preloaded library, such as Oclgrind."""
    paths = ["OpenCL.dll"] if sys.platform == "win32" else [None, cl._cl.__file__]
    library = next(library for library in map(ctypes.CDLL, paths) if hasattr(library, name))
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


class KernelReplay(Replay):
    def __init__(self, launches: Sequence[Launch], loop: NativeLoop) -> None:
        super().__init__(launches)
        self._loop = loop
        self._words, self._starts = array("Q"), array("q")
        for launch in launches:
            self._starts.append(len(self._words) if isinstance(launch, KernelLaunch) else _NO_ROW)
            if isinstance(launch, KernelLaunch):
                self._add_row(launch)

    def _add_row(self, launch: KernelLaunch) -> None:
        kernel, groups, group, constants, table = launch.command
        self._words.extend(
            (*self._loop.twin_of(kernel), groups * group, group, len(launch.buffers), len(constants), len(table))
        )
        self._words.extend(map(self._slot, launch.buffers))
        self._words.extend([buffer.int_ptr for buffer in constants])
        self._words.frombytes(table + bytes(-len(table) % 8))

    def _address(self, name: str, memory: cl.Buffer) -> int:
        return memory.int_ptr

    def _run_natively(self, queue: Any, addresses: array[int], start: int, stop: int, halt: Halt) -> int:
        tables = self._words.buffer_info()[0], addresses.buffer_info()[0]
        call = array("Q", [*self._loop.driver_functions, queue.handle_for_launches(), *tables, halt.address])
        return int(self._loop.run(call.buffer_info()[0], self._starts.buffer_info()[0], start, stop))
