"""Runs a primitive's kernels from the native loop `tasks.replay`, so that no Python runs between two launches."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from ctypes import addressof, c_char

from ...compiler.device import Halt, Launch, Queue, Replay
from ...core.dtypes import Array
from .kernel import address_of
from .launches import KernelLaunch
from .loops.tasks import NO_ROW
from .threads import Threads

_MOST_BRIEF = 8  # launches that may run without releasing the GIL


class KernelReplay(Replay):
    def __init__(self, launches: Sequence[Launch], threads: Threads) -> None:
        super().__init__(launches)
        self._threads = threads
        self._words, self._starts = array("q"), array("q")
        self._ends: dict[str, int] = {}
        self._wanted_threads, self._most_tensors, self._is_brief = 1, 0, len(launches) <= _MOST_BRIEF
        for launch in launches:
            if isinstance(launch, KernelLaunch) and threads.fits(launch.code) and not launch.starts_outside:
                self._add_row(launch)
            else:
                self._starts.append(NO_ROW)

    def _add_row(self, launch: KernelLaunch) -> None:
        kernel = launch.code
        threads = 1 if kernel.is_brief else min(kernel.threads, self._threads.count)
        self._starts.append(len(self._words))
        self._words.extend((kernel.address, threads, len(launch.places)))
        for buffer, start, end in launch.places:
            self._words.extend((self._slot(buffer), start))
            self._ends[buffer] = max(self._ends.get(buffer, 0), end)
        self._wanted_threads = max(self._wanted_threads, threads)
        self._most_tensors = max(self._most_tensors, len(launch.places))
        self._is_brief &= kernel.is_brief

    def _address(self, name: str, memory: Array) -> int:
        if len(memory) < self._ends[name]:  # the loops would go past it
            raise IndexError(f"{name} has {len(memory)} bytes, and a sweep spans {self._ends[name]}")
        return addressof(c_char.from_buffer(memory.data))

    def _run_natively(self, queue: Queue, addresses: array[int], start: int, stop: int, halt: Halt) -> int:
        if start == stop or self._starts[start] == NO_ROW:
            return start
        call = array("q", bytes(8 * (2 + self._most_tensors)))
        tables = map(address_of, (self._starts, self._words, addresses, call))
        return self._threads.replay([start, stop, halt.address, *tables], self._wanted_threads, self._is_brief)
