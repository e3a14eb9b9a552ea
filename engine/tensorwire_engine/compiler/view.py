"""A tensor as a kernel sees it: a buffer, and where in that buffer each element lies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..core.dtypes import DType
from ..core.layout import Digit, Digits, Dims, offset_along
from ..core.memory import MemoryDesc, layout_of


class View(NamedTuple):
    """Axes of size 1 broadcast, and a view of lower rank has them at its end: `[1]` broadcasts to anything."""

    buffer: str
    dtype: DType
    dims: Dims
    axes: tuple[Digits, ...]
    offset: int = 0
    """In elements."""
    indexed: Digits = ()
    """The further axes that a gather indexes with formulas."""

    @classmethod
    def of(cls, desc: MemoryDesc, buffer: str, byte_offset: int = 0) -> View:
        return cls(buffer, desc.dtype, desc.dims, layout_of(desc).axes, byte_offset // desc.dtype.itemsize)

    @property
    def elements(self) -> int:
        return math.prod(self.dims)

    @property
    def is_blocked(self) -> bool:
        return any(len(digits) > 1 for digits in self.axes)

    @property
    def strides(self) -> Dims:
        """Of each axis' lowest digit; 0 where it broadcasts."""
        return tuple([digits[0].stride if digits else 0 for digits in self.axes])

    @property
    def end(self) -> int:
        """An upper bound on the magnitude of any offset."""
        digits = [digit for axis in (*self.axes, self.indexed) for digit in axis]
        return abs(self.offset) + 1 + sum(abs(extent * stride - stride) for extent, stride in digits)

    def strided(self, dims: Sequence[int], strides: Sequence[int], offset: int) -> View:
        """A view of the same buffer with these dims, strides and offset."""
        axes = tuple((Digit(dim, stride),) if dim > 1 and stride else () for dim, stride in zip(dims, strides))  # noqa: B905
        return self._replace(dims=tuple(digits[0].extent if digits else 1 for digits in axes), axes=axes, offset=offset)

    def expanded(self, axis: int) -> View:
        """With a new axis of size 1."""
        dims, axes = self.dims, self.axes
        return self._replace(dims=(*dims[:axis], 1, *dims[axis:]), axes=(*axes[:axis], (), *axes[axis:]))

    def permuted(self, order: Sequence[int]) -> View:
        return self._replace(dims=tuple(self.dims[old] for old in order), axes=tuple(self.axes[old] for old in order))

    def placed(self, places: Sequence[int | None]) -> View:
        """With axis i as axis `places[i]` of a sweep. An axis whose place is None stays at its first element."""
        own = {place: axis for axis, place in enumerate(places) if place is not None}
        order = [own.get(place, len(self.dims)) for place in range(max(own, default=-1) + 1)]
        return self.padded(len(self.dims) + 1).permuted(order)

    def split(self, axis: int, *dims: int) -> View:
        """Splits an axis that has no blocks into several, the outermost first."""
        if self.dims[axis] == 1:
            dims = (1,) * len(dims)
        strides = [self._stride(axis) * math.prod(dims[place + 1 :]) for place in range(len(dims))]
        return self._with_axis(axis, dims, strides)

    def sliced(self, axis: int, start: int, count: int, step: int = 1) -> View:
        """`count` elements of an axis that has no blocks. An axis that broadcasts is left as it is."""
        if self.dims[axis] == 1 and count:
            return self
        stride = self._stride(axis)
        return self._with_axis(axis, [count], [stride * step])._replace(offset=self.offset + start * stride)

    def block(self, axis: int) -> int:
        """How many neighbours along the axis share its outermost digit: 1 where it has no blocks."""
        return math.prod(digit.extent for digit in self.axes[axis][:-1])

    def narrowed(self, axis: int, start: int, count: int) -> View:
        """As `sliced`, but the axis may have blocks, if one starts at `start`."""
        if self.dims[axis] in (1, count):
            return self
        assert start % self.block(axis) == 0
        first, digits = self.at(axis, start), self.axes[axis]
        if count == 1 or not digits:
            return first._with_axis(axis, [count], [0])
        digits = (*digits[:-1], digits[-1]._replace(extent=-(-count // self.block(axis))))
        return first._replace(
            dims=(*self.dims[:axis], count, *self.dims[axis + 1 :]),
            axes=(*self.axes[:axis], digits, *self.axes[axis + 1 :]),
        )

    def padded(self, rank: int) -> View:
        missing = rank - len(self.dims)
        return self._replace(dims=self.dims + (1,) * missing, axes=self.axes + ((),) * missing) if missing else self

    def reshaped(self, dims: Dims) -> View:
        """Only for a dense row-major view."""
        return View.of(MemoryDesc(dims, self.dtype), self.buffer)._replace(offset=self.offset)

    def at(self, axis: int, index: int) -> View:
        """The elements at this index of the axis."""
        dims, axes = self.dims, self.axes
        return self._replace(
            dims=(*dims[:axis], 1, *dims[axis + 1 :]),
            axes=(*axes[:axis], (), *axes[axis + 1 :]),
            offset=self.offset + offset_along(axes[axis], index),
        )

    def _stride(self, axis: int) -> int:
        assert len(self.axes[axis]) <= 1, "take the view out of its blocks first"
        return self.strides[axis]

    def _with_axis(self, axis: int, dims: Sequence[int], strides: Sequence[int]) -> View:
        new = tuple((Digit(dim, stride),) if dim > 1 and stride else () for dim, stride in zip(dims, strides))  # noqa: B905
        return self._replace(
            dims=(*self.dims[:axis], *dims, *self.dims[axis + 1 :]), axes=self.axes[:axis] + new + self.axes[axis + 1 :]
        )
