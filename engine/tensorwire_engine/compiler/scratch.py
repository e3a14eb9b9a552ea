"""Books room in a stream's scratchpad while a primitive is built."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..core.memory import MemoryDesc
from .view import View

SCRATCHPAD = "(scratchpad)"  # in brackets, like every buffer that no client names
_ALIGNMENT = 256


class Booking:
    """A stack: what a step or a nested primitive books is free again after it."""

    def __init__(self) -> None:
        self.peak = 0
        self._top = 0

    @property
    def next_offset(self) -> int:
        return -(-self._top // _ALIGNMENT) * _ALIGNMENT

    def reserve(self, size: int) -> None:
        """Room at `next_offset` that is free again at once: for launches that were scheduled apart."""
        if size:
            self.peak = max(self.peak, self.next_offset + size)

    def book(self, desc: MemoryDesc, copies: int = 1) -> View:
        """Room for `copies` tensors, one after another; returns the first."""
        start = self.next_offset
        self._top = start + desc.size_bytes * copies
        self.peak = max(self.peak, self._top)
        return View.of(desc, SCRATCHPAD, start)

    @contextmanager
    def scope(self, skip: int = 0) -> Iterator[None]:
        """Bookings inside it start `skip` bytes on."""
        top = self._top
        self._top += skip
        try:
            yield
        finally:
            self._top = top
