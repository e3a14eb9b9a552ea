"""Books room in a stream's scratchpad while a primitive is built."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..core.memory import MemoryDesc
from .device import Address
from .view import View

SCRATCHPAD = "(scratchpad)"  # in brackets, like every buffer that no client names
_ALIGNMENT = 256


def _segment(index: int) -> str:
    return f"(scratchpad {index})" if index else SCRATCHPAD


class Booking:
    """A stack: what a step or a nested primitive books is free again after it.

    A device limits the size of one allocation, often to a quarter of its memory. So a program's scratchpad is cut into
    segments of that size, each a buffer of its own. Offsets here count through all of them.
    """

    def __init__(self, largest_allocation: int) -> None:
        self.segment_bytes = largest_allocation // _ALIGNMENT * _ALIGNMENT
        self.peak = 0
        self._top = 0
        self._largest_range = 0
        """The furthest that any booking reaches from the start of its segment."""

    @property
    def next_offset(self) -> int:
        return -(-self._top // _ALIGNMENT) * _ALIGNMENT

    def segments(self) -> dict[str, int]:
        """The size of each buffer. If something fits no segment, that is one buffer which the device will refuse."""
        size = self.segment_bytes if self._largest_range <= self.segment_bytes else self.peak
        return {_segment(index): min(self.peak - start, size) for index, start in enumerate(range(0, self.peak, size))}

    def address(self, offset: int, size: int) -> Address:
        """Books a range that the caller has placed."""
        index, start = divmod(offset, self.segment_bytes)
        if size:
            self.peak = max(self.peak, offset + size)
            self._largest_range = max(self._largest_range, start + size)
        return Address(_segment(index if size else 0), start)

    def reserve(self, size: int) -> Address:
        """Room within one segment, which is free again at once: for launches that were scheduled apart."""
        offset = self.next_offset
        room = -offset % self.segment_bytes
        return self.address(offset + room if room < size else offset, size)

    def book(self, desc: MemoryDesc, copies: int = 1) -> View:
        """Room for `copies` tensors, one after another; returns the first."""
        start = self.next_offset
        self._top = start + desc.size_bytes * copies
        self.peak = max(self.peak, self._top)
        self._largest_range = max(self._largest_range, self._top)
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
