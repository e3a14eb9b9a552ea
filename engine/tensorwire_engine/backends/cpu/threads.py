"""Spreads tiles over threads. Which thread takes a tile never changes the result."""

from __future__ import annotations

import ctypes
import threading
from array import array
from collections.abc import Callable

import numpy as np

from ...core.dtypes import Array
from ...core.workers import Workers
from ..numpy.device import CACHE_LINE, aligned_bytes
from .kernel import Kernel, address_of
from .loops import tasks
from .loops.library import library
from .loops.tasks import Board

_MEMORY_BYTES = 6 * 2**20  # of each thread. A kernel that needs more runs alone.
_FUNCTION = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)
_BRIEF_FUNCTION = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 3)  # keeps Python's lock, which can take long to get back


class _Crew:
    """The helpers that watch one thread's board, or are on their way to it."""

    def __init__(self) -> None:
        self.board = array("q", [0] * len(Board))
        self.lock = threading.Lock()
        self.seats: set[int] = set()
        """Those that helpers have. The board's own thread has seat 0."""
        self.is_needed = False

    def keeps_helper(self, seat: int) -> bool:
        with self.lock:
            if not self.is_needed:
                self.seats.remove(seat)
            return self.is_needed


class _Own(threading.local):
    def __init__(self, threads: int) -> None:
        self.crew = _Crew()
        self.memory = _thread_memory(_MEMORY_BYTES)
        self.address: int = self.memory.ctypes.data
        self.shares: Array = aligned_bytes((threads + 1) * CACHE_LINE).view(np.int64).reshape(threads + 1, -1)[:, 0]
        self.shares_address: int = self.shares.ctypes.data


def _thread_memory(size: int) -> Array:
    """Words, of which the first is the thread's seat."""
    words: Array = aligned_bytes(CACHE_LINE + -(-size // 8) * 8).view(np.int64)
    words[0] = 0
    return words


class Threads:
    """The caller always works too, so other streams cannot starve it."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._helpers = Workers(max(count - 1, 1), "cpu tiles")
        self._own = _Own(count)
        self._worker = library().address(tasks.work)
        self._work, self._work_briefly = _FUNCTION(self._worker), _BRIEF_FUNCTION(self._worker)
        self._lead, self._assist = (_FUNCTION(library().address(role)) for role in (tasks.lead, tasks.assist))
        self._leader, loop = library().address(tasks.lead), library().address(tasks.replay)
        self._replay, self._replay_briefly = _FUNCTION(loop), _BRIEF_FUNCTION(loop)

    def fits(self, kernel: Kernel) -> bool:
        """Whether a thread's own memory is enough for it."""
        return kernel.memory_bytes <= _MEMORY_BYTES

    def replay(self, words: list[int], threads: int, is_brief: bool) -> int:
        """Calls `tasks.replay`. `words` lacks the board, `lead` and the shares."""
        crew = self._own.crew
        crew.board[Board.WORKER] = self._worker
        header = array("q", [*words, address_of(crew.board), self._leader, self._own.shares_address])
        try:
            if threads > 1:
                self._recruit(crew, threads - 1)
            return int((self._replay_briefly if is_brief else self._replay)(address_of(header), self._own.address))
        finally:
            crew.is_needed = False

    def run_kernel(self, kernel: Kernel, addresses: list[int]) -> None:
        own = self._own
        threads = min(self.count, kernel.threads) if self.fits(kernel) and not kernel.is_brief else 1
        own.shares[:] = 0
        own.shares[0] = threads
        call = array("q", [own.shares_address, kernel.address, *addresses])
        if not self.fits(kernel):
            memory = _thread_memory(kernel.memory_bytes)
            self._work(address_of(call), memory.ctypes.data)
        elif threads == 1:
            (self._work_briefly if kernel.is_brief else self._work)(address_of(call), own.address)
        else:
            crew = own.crew
            crew.board[Board.WORKER], crew.board[Board.CALL] = self._worker, address_of(call)
            try:
                self._recruit(crew, threads - 1)
                self._lead(address_of(crew.board), own.address)
            finally:
                crew.is_needed = False

    def _recruit(self, crew: _Crew, size: int) -> None:
        with crew.lock:
            crew.is_needed = True
            for seat in set(range(1, size + 1)) - crew.seats:
                self._helpers.submit(self._help, crew, seat)
                crew.seats.add(seat)

    def _help(self, crew: _Crew, seat: int) -> None:
        self._own.memory[0] = seat
        while crew.keeps_helper(seat):
            self._assist(address_of(crew.board), self._own.address)

    def run(self, task: Callable[[int], None], tasks: int) -> None:
        """Calls `task` for each index below `tasks`."""
        indices = iter(range(tasks))

        def work() -> None:
            with np.errstate(all="ignore"):
                for index in indices:
                    task(index)

        helpers = [self._helpers.submit(work) for _ in range(min(self.count, tasks) - 1)]
        try:
            work()
        finally:
            started = [helper for helper in helpers if not helper.cancel()]
            failures = [helper.exception() for helper in started]
        for failure in filter(None, failures):
            raise failure
