from __future__ import annotations

import math
import platform
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from ...compiler.device import Device, Launch, Queue
from ...compiler.sort_scan import Book, Pass
from ...compiler.sweep import Sweep
from ...core.dtypes import Array
from ...core.machine import usable_cores, usable_memory
from .launches import Launches
from .loops.library import host
from .product import find_product, product_parts
from .sort_scan import compile_pass
from .threads import Threads
from .tiling import aligned_bytes, tiling


def describe(threads: int | None) -> dict[str, Any]:
    return {
        "kind": "cpu",
        "device_type": "cpu",
        "name": f"{platform.machine()} {host().name}",
        "memory_bytes": usable_memory(),
        "compute_units": threads or usable_cores(),
    }


class _CpuQueue(Queue):
    """Everything has run by the time that its call returns."""

    def write(self, memory: Array, offset: int, data: Array) -> None:
        memory[offset : offset + len(data)] = data

    def read(self, memory: Array, offset: int, into: Array) -> None:
        into[:] = memory[offset : offset + len(into)]

    def clear(self, memory: Array, size: int) -> None:
        memory[:size] = 0

    def finish(self) -> None:
        pass


class CpuDevice(Device):
    kind = "cpu"
    is_host = True

    def __init__(self, threads: int | None = None) -> None:
        self.memory_bytes = self.largest_allocation = usable_memory()
        self._threads = Threads(threads or usable_cores())
        self._launches = Launches(self._threads)
        self._queue = nullcontext(_CpuQueue())

    def allocate(self, size: int) -> Array:
        return aligned_bytes(size)

    def queue(self, profiling: bool = False) -> AbstractContextManager[Queue]:
        return self._queue

    def staging(self) -> Array:
        return np.empty(2**20, np.uint8)

    def parts(self, sweep: Sweep) -> int:
        if product := find_product(sweep):
            return product_parts(sweep, product)
        counts = tiling(sweep).counts
        return math.prod(counts[axis] for axis in sweep.reduced)

    def compile(self, sweep: Sweep) -> Launch:
        assert not sweep.reduced or sweep.parts == self.parts(sweep)
        return self._launches.of(sweep)

    def compile_pass(self, job: Pass, book: Book) -> list[Launch]:
        return [compile_pass(job, self._threads, book)]
