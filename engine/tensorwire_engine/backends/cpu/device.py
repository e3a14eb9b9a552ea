from __future__ import annotations

import math
import platform
from collections.abc import Callable, Sequence
from typing import Any

from ...compiler.concurrency import Footprints
from ...compiler.device import Launch, Replay
from ...compiler.sweep import Sweep
from ...core.dtypes import DType
from ...core.machine import usable_cores, usable_memory
from ..numpy import NumpyDevice
from .launches import Launches
from .loops.library import host
from .padding import corrections, with_exact_terms
from .product import find_product, product_parts
from .replay import KernelReplay
from .threads import Threads
from .tiling import tiling


def describe(threads: int | None) -> dict[str, Any]:
    return {
        "kind": "cpu",
        "device_type": "cpu",
        "name": f"{platform.machine()} {host().name}",
        "memory_bytes": usable_memory(),
        "compute_units": threads or usable_cores(),
    }


class CpuDevice(NumpyDevice):
    """The reference device, with threads, and with compiled loops for every sweep that computes in f32."""

    kind = "cpu"

    def __init__(self, threads: int | None = None) -> None:
        super().__init__()
        self._threads = Threads(threads or usable_cores())
        self._launches = Launches(self._threads)

    def parts(self, sweep: Sweep) -> int:
        if sweep.real is DType.F64:
            return super().parts(sweep)
        if product := find_product(sweep):
            return product_parts(sweep, product)
        counts = tiling(sweep).counts
        return math.prod(counts[axis] for axis in sweep.reduced)

    def compile(self, sweep: Sweep) -> Launch:
        assert not sweep.reduced or sweep.parts == self.parts(sweep)
        return super().compile(sweep) if sweep.real is DType.F64 else self._launches.of(with_exact_terms(sweep))

    def compile_independent(self, sweeps: Sequence[Sweep]) -> list[Launch]:
        return [
            self.compile(own) if own.real is DType.F64 else self._launches.of(with_exact_terms(own), in_place=True)
            for own in sweeps
        ]

    def corrections(self, sweep: Sweep) -> list[Launch]:
        return [] if sweep.real is DType.F64 else corrections(sweep)

    def replay(self, launches: Sequence[Launch], footprints: Footprints) -> Replay:
        return KernelReplay(launches, self._threads)

    def _run_tasks(self, task: Callable[[int], None], count: int) -> None:
        self._threads.run(task, count)
