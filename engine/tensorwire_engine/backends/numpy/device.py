from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from ...compiler.device import Device, Launch, PythonLaunch, Queue
from ...compiler.sort_scan import Append, Book, SortScanJob
from ...compiler.sweep import Sweep
from ...core.dtypes import Array
from ...core.machine import usable_memory
from .append import compile_append
from .sort_scan import compile_sort_scan
from .sweeps import Evaluator

CACHE_LINE = 64
_PAGE = 4096


def describe() -> dict[str, Any]:
    return {
        "kind": "numpy",
        "device_type": "cpu",
        "name": f"NumPy {np.__version__}, the slow reference",
        "memory_bytes": usable_memory(),
        "compute_units": 1,
    }


def aligned_bytes(size: int) -> Array:
    """Large arrays start on a page. Otherwise consecutive ones lie one cache line apart within their pages, and the
    processor makes each load from the first wait for the last store to the second.
    """
    alignment = _PAGE if size >= 2**8 * _PAGE else CACHE_LINE
    raw = np.zeros(size + alignment, np.uint8)  # a large array takes its pages only as they are written
    start = -raw.ctypes.data % alignment
    return raw[start : start + size]


class _HostQueue(Queue):
    """Every call has done its work by the time that it returns."""

    def write(self, memory: Array, offset: int, data: Array) -> None:
        memory[offset : offset + len(data)] = data

    def read(self, memory: Array, offset: int, into: Array) -> None:
        into[:] = memory[offset : offset + len(into)]

    def clear(self, memory: Array, size: int) -> None:
        memory[:size] = 0

    def finish(self) -> None:
        pass


class NumpyDevice(Device):
    """Its buffers are arrays of bytes, and its launches run on the calling thread."""

    kind = "numpy"
    is_host = True

    def __init__(self) -> None:
        self.memory_bytes = self.largest_allocation = usable_memory()
        self._queue = nullcontext(_HostQueue())

    def allocate(self, size: int) -> Array:
        return aligned_bytes(size)

    pinned_memory = allocate

    def queue(self, profiling: bool = False) -> AbstractContextManager[Queue]:
        return self._queue

    def staging(self) -> Array:
        return np.empty(2**20, np.uint8)

    def parts(self, sweep: Sweep) -> int:
        return 1  # the evaluator carries a long row's totals from tile to tile

    def compile(self, sweep: Sweep) -> Launch:
        return PythonLaunch("numpy", Evaluator(sweep).run, [view.buffer for view in sweep.views])

    def compile_sort_scan(self, job: SortScanJob, book: Book) -> list[Launch]:
        return [compile_append(job) if isinstance(job, Append) else compile_sort_scan(job, book, self._run_tasks)]

    def _run_tasks(self, task: Callable[[int], None], count: int) -> None:
        with np.errstate(all="ignore"):
            for index in range(count):
                task(index)
