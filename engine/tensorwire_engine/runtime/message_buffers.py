"""The host memory through which a group's messages travel."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack

from ..core.dtypes import Array

Reserve = Callable[[int], AbstractContextManager[None]]
"""Counts bytes against a session's memory limits, or raises `OutOfMemory`."""


class MessageBuffers:
    """Keeps buffers for the next step, since pinning memory takes longer than sending it. Thread-safe."""

    def __init__(self, allocate: Callable[[int], Array], reserve: Reserve) -> None:
        self._allocate, self._reserve = allocate, reserve
        self._lock = threading.Lock()
        self._idle: list[Array] = []
        """The least recently used comes first."""
        self._reservations: dict[int, ExitStack] = {}
        """By the `id` of each buffer, idle or lent."""
        self._lent_bytes = self._most_lent_bytes = 0
        self._is_closed = False

    def take(self, size: int) -> Array:
        with self._lock:
            index = next((index for index, own in enumerate(self._idle) if len(own) == size), None)
            buffer = self._new(size) if index is None else self._idle.pop(index)
            self._lent_bytes += size
            self._most_lent_bytes = max(self._most_lent_bytes, self._lent_bytes)
            return buffer

    def give_back(self, buffers: Iterable[Array]) -> None:
        with self._lock:
            for buffer in () if self._is_closed else buffers:
                self._lent_bytes -= len(buffer)
                self._idle.append(buffer)

    def close(self) -> None:
        with self._lock:
            self._is_closed, self._idle = True, []
            while self._reservations:
                self._reservations.popitem()[1].close()

    def _new(self, size: int) -> Array:
        """First drops old sizes, until no more is idle than twice what was ever lent at once."""
        while sum(map(len, self._idle)) > 2 * self._most_lent_bytes:
            self._reservations.pop(id(self._idle.pop(0))).close()
        with ExitStack() as reservation:
            reservation.enter_context(self._reserve(size))
            buffer = self._allocate(size)
            if not self._is_closed:
                self._reservations[id(buffer)] = reservation.pop_all()
        return buffer
