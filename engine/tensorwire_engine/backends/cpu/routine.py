"""A routine is a sweep's work on one tile, encoded as the words that `loops.interpreter` runs."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Iterator

from ...core.layout import Dims
from ..numpy.device import CACHE_LINE
from ..numpy.tiling import Tiling
from .loops.interpreter import AXIS_BYTES, FIRST_AXIS, NO_BUFFER, OWN_MEMORY, WORD
from .steps import Access
from .tiling import padded

LOCAL = "(local)"
"""Each thread's private buffer. A view of it holds only the current tile."""


class Routine:
    """Lays out the thread's frame, and encodes how to find a tile. A subclass appends the instructions to `words`.

    It refers to buffers by their index in `buffers`, and appends new ones. The last axis of `tiles` has size 1.
    """

    def __init__(
        self, accesses: Iterable[Access], tiles: Tiling, block: Dims, buffers: list[str], reduced: Dims
    ) -> None:
        self._rank = len(tiles.dims)
        first = FIRST_AXIS + self._rank * AXIS_BYTES
        self._cursors = {access: first + index * WORD for index, access in enumerate(dict.fromkeys(accesses))}
        self._frame_cursor = first + len(self._cursors) * WORD
        buffers += dict.fromkeys(each.buffer for each in self._cursors if each.buffer not in (*buffers, LOCAL, ""))
        self.frame_bytes = padded(self._frame_cursor + WORD, CACHE_LINE)
        self.tiles = math.prod(tiles.counts)
        self.words = array("q", self._header(tiles, block, buffers, reduced))

    def _axis(self, axis: int) -> int:
        """Where the frame holds this axis' counters."""
        return FIRST_AXIS + (self._rank - 1 - axis) * AXIS_BYTES

    def _reserve(self, size: int) -> int:
        """Returns the offset of this many new bytes in the frame."""
        start = self.frame_bytes
        self.frame_bytes += padded(size, CACHE_LINE)
        return start

    def _header(self, tiles: Tiling, block: Dims, buffers: list[str], reduced: Dims) -> Iterator[int]:
        yield from (self._rank, len(self._cursors))
        for access in self._cursors:
            yield {LOCAL: OWN_MEMORY, "": NO_BUFFER}.get(access.buffer) or buffers.index(access.buffer)
            yield access.offset
        counts = tiles.counts
        results = math.prod(dim for axis, dim in enumerate(tiles.dims) if axis not in reduced)
        for axis in reversed(range(self._rank)):
            yield from (tiles.dims[axis], tiles.shape[axis], block[axis], counts[axis])
            for access in self._cursors:
                if access.buffer == LOCAL or counts[axis] == 1:
                    yield 0
                elif axis in reduced and access.is_per_row:
                    yield results * access.dtype.itemsize
                else:
                    yield access.strides[axis] * tiles.shape[axis]
            results *= counts[axis] if axis in reduced else 1
