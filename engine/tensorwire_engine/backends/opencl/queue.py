from __future__ import annotations

import threading
import time
from collections.abc import Callable

import numpy as np
import pyopencl as cl

from ...compiler.device import Queue, Span
from ...core.dtypes import Array

# GPU drivers wait by spinning a core, which answers soonest. Further streams nap instead.
_SPINNING = threading.Lock()
_SPIN_SECONDS = 300e-6
_LONGEST_NAP = 1e-3
_ZERO_WORD, _ZERO_BYTE = np.zeros(4, np.uint32), np.zeros(1, np.uint8)


class OpenClQueue(Queue):
    def __init__(self, context: cl.Context, profiling: bool) -> None:
        timing = cl.command_queue_properties.PROFILING_ENABLE
        self.commands = cl.CommandQueue(context, properties=timing) if profiling else cl.CommandQueue(context)
        self._driver_spins = bool(self.commands.device.type & cl.device_type.GPU)
        self._handle = self.commands.int_ptr
        self._is_busy = False
        self._timed: list[cl.Event] | None = None
        self._transfers: list[cl.Event] = []
        """Each holds its host array, and would wait for its copy if it were dropped earlier."""

    def record(self, event: cl.Event) -> None:
        """Notes a command that was queued."""
        self._is_busy = True
        if self._timed is not None:
            self._timed.append(event)

    def handle_for_launches(self) -> int:
        """The `cl_command_queue`, for a caller that enqueues on it directly."""
        self._is_busy = True
        return self._handle

    def write(self, memory: cl.Buffer, offset: int, data: Array) -> None:
        if len(data):
            cl.enqueue_copy(self.commands, memory, data, dst_offset=offset)

    def read(self, memory: cl.Buffer, offset: int, into: Array) -> None:
        if len(into):
            cl.enqueue_copy(self.commands, into, memory, src_offset=offset)

    def start_write(self, memory: cl.Buffer, data: Array, offset: int = 0) -> None:
        if len(data):
            self._is_busy = True
            self._transfers.append(cl.enqueue_copy(self.commands, memory, data, dst_offset=offset, is_blocking=False))

    def start_read(self, memory: cl.Buffer, into: Array, offset: int = 0) -> None:
        if len(into):
            self._is_busy = True
            self._transfers.append(cl.enqueue_copy(self.commands, into, memory, src_offset=offset, is_blocking=False))

    def marker(self) -> Callable[[], None]:
        event = cl.enqueue_marker(self.commands)
        self.commands.flush()
        return event.wait

    def clear(self, memory: cl.Buffer, size: int) -> None:
        pattern = _ZERO_BYTE if size % _ZERO_WORD.nbytes else _ZERO_WORD
        self.record(cl.enqueue_fill_buffer(self.commands, memory, pattern, 0, size))

    def finish(self) -> None:
        if not self._is_busy:
            return
        self._is_busy = False
        may_spin = _SPINNING.acquire(blocking=False)
        try:
            if self._driver_spins and not may_spin:
                self._nap_until(cl.enqueue_marker(self.commands))
            self.commands.finish()
        finally:
            if may_spin:
                _SPINNING.release()
            self._transfers.clear()

    def span(self, work: Callable[[], None]) -> Span | None:
        events: list[cl.Event] = []
        self._timed = events
        try:
            work()
        finally:
            self._timed = None
        if not events:
            return None
        first, last = events[0], events[-1]
        return lambda: (first.profile.start, last.profile.end)

    def _nap_until(self, event: cl.Event) -> None:
        """Naps grow with the wait, and so add at most a 64th to a long one."""
        self.commands.flush()
        start = time.perf_counter()
        while event.command_execution_status > cl.command_execution_status.COMPLETE:
            waited = time.perf_counter() - start
            time.sleep(0 if waited < _SPIN_SECONDS else min(waited / 64, _LONGEST_NAP))
