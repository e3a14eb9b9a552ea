"""An OpenCL command queue."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from ...core.dtypes import Array
from .driver import Command, KernelQueue, wait_for_gpu

_ZERO_WORD, _ZERO_BYTE = np.zeros(4, np.uint32), np.zeros(1, np.uint8)


class OpenClKernel(NamedTuple):
    compiled: cl.Kernel
    lock: threading.Lock
    """Held from setting the arguments until the launch."""
    program: cl.Program
    """Intel's CPU runtime forgets a program that only its kernels refer to."""


class OpenClQueue(KernelQueue):
    def __init__(self, context: cl.Context, profiling: bool) -> None:
        timing = cl.command_queue_properties.PROFILING_ENABLE
        self.commands = cl.CommandQueue(context, properties=timing) if profiling else cl.CommandQueue(context)
        self._driver_spins = bool(self.commands.device.type & cl.device_type.GPU)
        self._handle = self.commands.int_ptr
        self._is_busy = False
        self._transfers: list[cl.Event] = []
        """Each holds its host array, and would wait for its copy if it were dropped earlier."""

    def launch(self, command: Command, memories: Sequence[cl.Buffer]) -> None:
        (kernel, lock, _), groups, group, constants, value = command
        with lock:
            kernel.set_args(*memories, *constants, *[value] * bool(value))
            self._record(cl.enqueue_nd_range_kernel(self.commands, kernel, (groups * group,), (group,)))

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
        self._record(cl.enqueue_fill_buffer(self.commands, memory, pattern, 0, size))

    def finish(self) -> None:
        if not self._is_busy:
            return
        self._is_busy = False
        try:
            if self._driver_spins:
                wait_for_gpu(self.commands.finish, self._start_polling)
            else:
                self.commands.finish()
        finally:
            self._transfers.clear()

    @staticmethod
    def _nanoseconds(first: cl.Event, last: cl.Event) -> tuple[int, int]:
        return first.profile.start, last.profile.end

    def _record(self, event: cl.Event) -> None:
        self._is_busy = True
        if self._span is not None:
            self._span.append(event)

    def _start_polling(self) -> Callable[[], bool]:
        event = cl.enqueue_marker(self.commands)
        self.commands.flush()
        return lambda: event.command_execution_status <= cl.command_execution_status.COMPLETE
