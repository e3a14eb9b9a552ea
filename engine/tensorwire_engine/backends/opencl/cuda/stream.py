"""A CUDA stream, as a queue."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from ....core.dtypes import Array
from ..driver import Command, KernelQueue, wait_for_gpu
from .api import CALL_WORDS, NOT_READY, Context, CudaError, Resource

_NON_BLOCKING = 1  # does not wait for the default stream, which PyTorch may be using
_SLEEPS_UNTIMED = 3  # an event's flags
_PAUSE_MICROSECONDS = 100


def argument_words(command: Command, buffers: Iterable[int]) -> array[int]:
    """A word for each buffer and each constant, and then those of the argument that is passed by value."""
    words = array("Q", [*buffers, *[own.handle for own in command.constants]])
    words.frombytes(command.value)
    return words


class _Stamp(Resource):
    __slots__ = ("nanoseconds",)

    nanoseconds: int
    """Set once its stream has finished."""


class Stream(KernelQueue):
    """Copies are held back until the next launch or wait. Each separate call would have to get the GIL back."""

    def __init__(self, cuda: Context) -> None:
        self._cuda = cuda
        self._stream = Resource(cuda, cuda.make("cuStreamCreate", _NON_BLOCKING), "cuStreamDestroy_v2")
        self._is_busy = False
        self._held_back = array("Q")
        self._transfers: list[Array] = []
        self._stamps: list[_Stamp] = []
        """Those since the stream last finished, after the last one from before that."""

    @property
    def handle(self) -> int:
        return self._stream.handle

    def submit(self, calls: bytes = b"") -> None:
        """Makes the calls that were held back, and then these. After a failure, `finish` retries only the former."""
        self._is_busy, queued = True, self._held_back
        queued.frombytes(calls)
        try:
            if queued:
                self._cuda.call_all(queued)
        finally:
            del queued[max(len(queued) - len(calls) // 8, 0) :]

    def launch(self, command: Command, memories: Sequence[Resource]) -> None:
        words = argument_words(command, [own.handle for own in memories])
        first = words.buffer_info()[0]
        pointers = array("Q", range(first, first + 8 * len(words), 8)).tobytes()
        sizes = command.groups, 1, 1, command.group, 1, 1, 0
        self._timed("cuLaunchKernel", command.kernel.function, *sizes, self.handle, pointers, None)

    def write(self, memory: Resource, offset: int, data: Array) -> None:
        self.start_write(memory, data, offset)
        self.finish()

    def read(self, memory: Resource, offset: int, into: Array) -> None:
        self.start_read(memory, into, offset)
        self.finish()

    def start_write(self, memory: Resource, data: Array, offset: int = 0) -> None:
        if len(data):
            self._enqueue("cuMemcpyHtoDAsync_v2", memory.handle + offset, self._held(data), data.nbytes)

    def start_read(self, memory: Resource, into: Array, offset: int = 0) -> None:
        if len(into):
            self._enqueue("cuMemcpyDtoHAsync_v2", self._held(into), memory.handle + offset, into.nbytes)

    def marker(self) -> Callable[[], None]:
        event = Resource(self._cuda, self._cuda.make("cuEventCreate", _SLEEPS_UNTIMED), "cuEventDestroy_v2")
        self._enqueue("cuEventRecord", event.handle)
        self.submit()
        return lambda: self._cuda("cuEventSynchronize", event.handle)

    def clear(self, memory: Resource, size: int) -> None:
        self._timed("cuMemsetD8Async", memory.handle, 0, size, self.handle)

    def finish(self) -> None:
        if not self._is_busy:
            return
        try:
            wait_for_gpu(self._synchronize, self._start_polling)
        except CudaError:
            with suppress(CudaError):  # what was queued before the failure still uses its memory
                self._cuda("cuStreamSynchronize", self.handle)
            raise
        finally:
            self._is_busy = False
            del self._transfers[:], self._held_back[:]
        if len(self._stamps) > 1:
            self._read_stamps()

    @staticmethod
    def _nanoseconds(first: _Stamp, last: _Stamp) -> tuple[int, int]:
        return first.nanoseconds, last.nanoseconds

    def _enqueue(self, routine: str, *arguments: int) -> None:
        self._is_busy, padding = True, [0] * (CALL_WORDS - 2 - len(arguments))
        self._held_back.extend((self._cuda.addresses[routine], *arguments, self._stream.handle, *padding))

    def _held(self, host: Array) -> int:
        assert host.flags.c_contiguous
        self._transfers.append(host)
        return host.ctypes.data

    def _timed(self, routine: str, *arguments: object) -> None:
        self.submit()
        if self._span is None:
            self._cuda(routine, *arguments)
            return
        start, end = (_Stamp(self._cuda, self._cuda.make("cuEventCreate", 0), "cuEventDestroy_v2") for _ in range(2))
        if not self._span and self._has_ended():  # or it would stamp the start 6 us before the launch arrives
            self._enqueue_pause()
        self._cuda("cuEventRecord", start.handle, self.handle)
        self._cuda(routine, *arguments)
        self._cuda("cuEventRecord", end.handle, self.handle)
        self._stamps += start, end
        self._span += start, end

    def _enqueue_pause(self) -> None:
        usleep = ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p)
        self._cuda("cuLaunchHostFunc", self.handle, usleep, _PAUSE_MICROSECONDS)

    def _read_stamps(self) -> None:
        """CUDA has no clock, only the time between two events. That is an f32, so each stamp counts from the last."""
        milliseconds, before = ctypes.c_float(), self._stamps[0]
        before.nanoseconds = getattr(before, "nanoseconds", 0)
        for stamp in self._stamps[1:]:
            self._cuda("cuEventElapsedTime", ctypes.byref(milliseconds), before.handle, stamp.handle)
            stamp.nanoseconds, before = before.nanoseconds + round(milliseconds.value * 1e6), stamp
        self._stamps = [before]

    def _synchronize(self) -> None:
        self._enqueue("cuStreamSynchronize")
        self._cuda.call_all(self._held_back)

    def _start_polling(self) -> Callable[[], bool]:
        self.submit()
        return self._has_ended

    def _has_ended(self) -> bool:
        try:
            self._cuda("cuStreamQuery", self._stream.handle)
        except CudaError as error:
            return error.code != NOT_READY
        return True
