"""Page-locked host memory, which a GPU copies to and from about ten times as fast as ordinary memory."""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict, deque
from contextlib import suppress
from typing import Any

import numpy as np
import pyopencl as cl

from ...core.dtypes import Array
from ...core.workers import Workers

_SMALLEST_BYTES = 2**12
_MOST_BYTES = 2**25  # in the buffers of one size
_MOST_BUFFERS = 64
_BYTE = np.dtype(np.uint8)


def pin(queue: cl.CommandQueue, size: int) -> Array:
    """Blocks, perhaps until running kernels have ended."""
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size)
    access: Any = cl.map_flags.READ | cl.map_flags.WRITE
    pinned: Array = cl.enqueue_map_buffer(queue, buffer, access, 0, (size,), _BYTE)[0]
    return pinned


def lend(pinned: Array, size: int, idle: deque[Array]) -> Array:
    """The first `size` bytes. `pinned` goes to `idle` once the result and all its views are gone."""
    lent = np.frombuffer(pinned.data[:size], np.uint8)  # views of a plain slice would hold `pinned`, but not the slice
    weakref.finalize(lent, idle.append, pinned).atexit = False
    return lent


class PinnedPool:
    """A few buffers for each power of two. If none is idle, it lends ordinary memory, and pins one more for later."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        self._lock = threading.Lock()
        self._idle: dict[int, deque[Array]] = defaultdict(deque)
        self._counts: dict[int, int] = defaultdict(int)
        self._pinner = Workers(1, "pinner")

    def take(self, size: int) -> Array:
        """Never blocks."""
        capacity = max(1 << (size - 1).bit_length(), _SMALLEST_BYTES)
        with self._lock:
            if idle := self._idle[capacity]:
                return lend(idle.pop(), size, idle)
            if self._counts[capacity] < min(_MOST_BYTES // capacity, _MOST_BUFFERS):
                self._counts[capacity] += 1
                with suppress(RuntimeError):  # the host has no thread to spare
                    self._pinner.submit(lambda: idle.append(pin(self._queue, capacity)))
        return np.empty(size, np.uint8)

    def close(self) -> None:
        self._pinner.shutdown()
