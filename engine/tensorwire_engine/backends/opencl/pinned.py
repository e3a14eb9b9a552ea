"""Page-locked host memory, which a GPU copies to and from about ten times as fast as ordinary memory."""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from ...core.dtypes import Array
from ...core.workers import Workers

_SMALLEST_BYTES = 2**12
_MOST_BYTES = 2**25  # in the buffers of one size
_MOST_BUFFERS = 64


def lend(pinned: Array, size: int, idle: deque[Array]) -> Array:
    """The first `size` bytes. `pinned` goes to `idle` once the result and all its views are gone."""
    lent = np.frombuffer(pinned.data[:size], np.uint8)  # views of a plain slice would hold `pinned`, but not the slice
    weakref.finalize(lent, idle.append, pinned).atexit = False
    return lent


class PinnedPool:
    """A few buffers for each power of two. If none is idle, it lends ordinary memory, and pins one more for later."""

    def __init__(self, pin: Callable[[int], Array]) -> None:
        self._pin = pin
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
                    self._pinner.submit(lambda: idle.append(self._pin(capacity)))
        return np.empty(size, np.uint8)

    def close(self) -> None:
        self._pinner.shutdown()
