"""The API through which a device's memory is allocated and its kernels are launched.

OpenCL compiles every kernel. `opencl_driver.py` also runs them, on any device; on Hopper, `cuda/` runs them instead.
"""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import pyopencl as cl

from ...compiler.concurrency import Footprints
from ...compiler.device import Launch, Memory, Queue, Replay, Span
from ...core.dtypes import Array

# GPU drivers wait by spinning a core, which answers soonest. Further streams nap instead.
_SPINNING = threading.Lock()
_SPIN_SECONDS = 300e-6
_LONGEST_NAP = 1e-3

Kernel = Any
"""A loaded kernel, in whatever form its driver keeps it."""


class Source(NamedTuple):
    name: str
    text: str
    resident: int
    value_bytes: int
    """The size of the last argument, if that is passed by value."""


class Command(NamedTuple):
    """A launch, less the buffers that are its first arguments."""

    kernel: Kernel
    groups: int
    group: int
    constants: Sequence[Memory]
    """The next arguments."""
    value: bytes
    """The last argument, if that is passed by value."""


class Failure(NamedTuple):
    routine: str
    is_out_of_memory: bool


class KernelQueue(Queue):
    _span: list[Any] | None = None
    """While `span` runs its work, the queue adds the driver's events for each launch here."""

    @abstractmethod
    def launch(self, command: Command, memories: Sequence[Memory]) -> None: ...

    def span(self, work: Callable[[], None]) -> Span | None:
        events: list[Any] = []
        self._span = events
        try:
            work()
        finally:
            self._span = None
        return partial(self._nanoseconds, events[0], events[-1]) if events else None

    @staticmethod
    @abstractmethod
    def _nanoseconds(first: Any, last: Any) -> tuple[int, int]:
        """When one event began and another ended. The queue has finished."""


class Driver(ABC):
    overlaps_launches = False

    @abstractmethod
    def allocate(self, size: int) -> Memory: ...

    @abstractmethod
    def constant(self, data: bytes) -> Memory:
        """Memory that holds these bytes, ready for any queue."""

    @abstractmethod
    def pin(self, size: int) -> Array:
        """Page-locked host memory. Blocks, perhaps until running kernels have ended."""

    @abstractmethod
    def queue(self, profiling: bool) -> KernelQueue: ...

    @abstractmethod
    def load(self, program: cl.Program, source: Source) -> Kernel:
        """The kernel of a program that OpenCL has built."""

    @abstractmethod
    def replay(self, launches: Sequence[Launch], footprints: Footprints) -> Replay: ...

    def failure(self, error: Exception) -> Failure | None:
        """None unless the error is the driver's."""
        if not isinstance(error, cl.Error):
            return None
        is_full = isinstance(error, cl.MemoryError) or error.code == cl.status_code.OUT_OF_RESOURCES
        return Failure(error.routine, is_full)


def wait_for_gpu(spin: Callable[[], None], start_polling: Callable[[], Callable[[], bool]]) -> None:
    """`spin` is the driver's own wait. `start_polling` gives a function that says whether the work has ended.

    Naps grow with the wait, and so add at most a 64th to a long one.
    """
    if _SPINNING.acquire(blocking=False):
        try:
            return spin()
        finally:
            _SPINNING.release()
    has_ended, start = start_polling(), time.perf_counter()
    while not has_ended():
        waited = time.perf_counter() - start
        time.sleep(0 if waited < _SPIN_SECONDS else min(waited / 64, _LONGEST_NAP))
    return spin()
