"""Gathers by tensors of indices, and the scatters that are their gradients.

A gather is a bounds-checked load. A scatter sorts the indices, so that each element of the result can look up its
updates. It needs no atomics, and its sums are deterministic.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..compiler.builder import Plan
from ..compiler.expression import Expr, Type, constant, gather, load, position, select
from ..compiler.sort_scan import Combine, Locate, Scan, Sort
from ..compiler.sweep import Store
from ..compiler.view import View
from ..core.dtypes import DType
from ..core.layout import Dims, Tag
from ..core.memory import MemoryDesc
from .windows import counter, whole

_NOWHERE = -1
_RAW = {1: DType.U8, 2: DType.BF16, 4: DType.S32, 8: DType.S64}  # kernels hold all of these as integers


def moved(*views: View) -> tuple[Type, list[View]]:
    """How elements pass between these views, and the views for that: as bits, unless they are different floats."""
    if len({view.dtype for view in views}) > 1:
        return Type.REAL, list(views)
    return Type.BITS, [view._replace(dtype=_RAW[view.dtype.itemsize]) for view in views]


def lined_up(plan: Plan, dims: Dims, axis: int) -> tuple[View, View]:
    """An s64 scratch tensor with `axis` innermost: as it is, and as the rows that a pass takes."""
    others = [other for other in range(len(dims)) if other != axis]
    view = plan.scratch(MemoryDesc(dims, DType.S64, Tag((*others, axis))))
    return view, view.reshaped((math.prod(dims[other] for other in others), dims[axis]))


class Selection:
    """The picked tensor has the axes of the source, but that the `slots` from `axis` on give way to the `span`."""

    def __init__(
        self, plan: Plan, source: Dims, axis: int, indices: Sequence[View], *, elements: bool, wraps: bool
    ) -> None:
        """Also reports on the index rule."""
        self.plan, self.source, self.axis = plan, source, axis
        self.slots = source[axis : axis + len(indices)]
        rank = max(len(view.dims) for view in indices)
        end = rank if elements else axis + rank
        indices = [view.placed(range(end - len(view.dims), end)).padded(end) for view in indices]
        dims = tuple(max(sizes) if min(sizes) else 0 for sizes in zip(*(view.dims for view in indices), strict=True))
        self.span = dims[axis : axis + 1] if elements else dims[axis:]
        self.picked = dims if elements else source[:axis] + self.span + source[axis + len(indices) :]
        self.index_dims = dims + (1,) * (len(self.picked) - end)

        self.indices = []
        self.is_inside = constant(True, Type.TRUTH)
        for view, size in zip(indices, self.slots, strict=True):
            index = load(view, Type.WHOLE)
            self.indices.append(index := select(index < 0, index + whole(size * wraps), index))
            self.is_inside &= (index >= 0) & (index < whole(size))
        plan.sweep([plan.status(~self.is_inside)], over=range(max(end, 1)))

    def pick(self, source: View, type: Type) -> Expr:
        """A formula over the picked tensor."""
        source = self.plan.unblocked(source)
        places = self.in_picked(*self.indices)
        for axis, place in enumerate(places):
            if isinstance(place, int) and source.dims[axis] != self.picked[place]:
                source = source.sliced(axis, 0, self.picked[place])
        return gather(source, places, type)

    def slot(self) -> Expr:
        """The row-major number of the slot that each index names."""
        number = self.indices[0]
        for index, size in zip(self.indices[1:], self.slots[1:], strict=True):
            number = number * whole(size) + index
        return select(self.is_inside, number, _NOWHERE)

    def in_picked(self, *middle: int | Expr) -> list[int | Expr]:
        """Places for a gather in a sweep over the picked tensor: these, between the axes that are not indexed."""
        return [*range(self.axis), *middle, *range(self.axis + len(self.span), len(self.picked))]

    def in_source(self, *middle: int | Expr) -> list[int | Expr]:
        """Likewise over the source, which may reach further along those axes."""
        before, after = range(self.axis), range(self.axis + len(self.slots), len(self.source))
        shift = len(self.span) - len(self.slots)

        def follow(axis: int, picked: int) -> int | Expr:
            return axis if picked == self.source[axis] else counter(axis, self.source[axis])

        return [
            *(follow(axis, self.picked[axis]) for axis in before),
            *middle,
            *(follow(axis, self.picked[axis + shift]) for axis in after),
        ]

    def flattened(self, dims: Dims, length: int | None = None) -> Dims:
        """Dims like those of the picked tensor, with one axis in the place of the span."""
        middle = math.prod(self.span) if length is None else length
        return (*dims[: self.axis], middle, *dims[self.axis + len(self.span) :])


class _Runs(NamedTuple):
    """The indices, sorted along the span, in which those that name one slot form a run."""

    keys: View
    """As rows."""
    origins: View
    ends: View


class Arrivals:
    """The inverse of a selection: for each element of the source, the picked elements that came from it."""

    def __init__(self, selection: Selection, ignored: int | None = None) -> None:
        """Nothing arrives at the slot `ignored`."""
        self._selection, self._plan = selection, selection.plan
        self._runs = self._sorted(ignored)
        axis, slots = selection.axis, selection.slots
        places = selection.in_source(*range(axis, axis + len(slots)))
        self._end = gather(self._runs.ends.split(axis, *slots), places, Type.WHOLE, _NOWHERE)
        self.any = self._end >= 0

    def last(self, picked: View, type: Type) -> Expr:
        """A formula over the source: the last of its elements of `picked`, in row-major order."""
        within = self._selection.in_source
        origin = gather(self._runs.origins, within(self._end), Type.WHOLE)
        return gather(self._with_flat_span(picked), within(origin), type)

    def is_last(self) -> Expr:
        """A formula over the picked tensor: whether `last` takes this element."""
        selection = self._selection
        end = gather(self._runs.ends, selection.in_picked(selection.slot()), Type.WHOLE)
        origin = gather(self._runs.origins, selection.in_picked(end), Type.WHOLE)
        return origin.equals(position((1,) * selection.axis + selection.span))

    def total(self, picked: View, type: Type = Type.REAL, combine: Combine = "add") -> Expr:
        """A formula over the source: the sum, product or extreme of its elements of `picked`, or 0 if it has none."""
        plan, axis, (keys, origins, _) = self._plan, self._selection.axis, self._runs
        dims = self._selection.flattened(picked.dims)
        others = [other for other in range(len(dims)) if other != axis]
        rows = [other for other in others if origins.dims[other] != 1]
        columns = [other for other in others if other not in rows]
        sums = plan.scratch(MemoryDesc(dims, type.dtype(plan.real), Tag((*rows, axis, *columns))))
        with plan.scope():
            places = [load(origins, Type.WHOLE) if other == axis else other for other in range(len(dims))]
            plan.sweep([Store(sums, gather(self._with_flat_span(picked), places, type))])
        lines = sums.reshaped((*keys.dims, math.prod(dims[other] for other in columns)))
        plan.run(Scan(lines, lines, keys, combine))
        return gather(sums, self._selection.in_source(self._end), type)

    def _sorted(self, ignored: int | None) -> _Runs:
        plan, selection, axis = self._plan, self._selection, self._selection.axis
        dims, slot = selection.flattened(selection.index_dims), selection.slot()
        if ignored is not None:
            slot = select(slot.equals(whole(ignored)), _NOWHERE, slot)
        (_, sorted_rows), (origins, origin_rows) = (lined_up(plan, dims, axis) for _ in range(2))
        with plan.scope():
            keys, key_rows = lined_up(plan, dims, axis)
            plan.sweep([Store(keys.split(axis, *selection.span), slot)])
            plan.run(Sort(key_rows, sorted_rows, origin_rows))
        ends, end_rows = lined_up(plan, selection.flattened(selection.index_dims, math.prod(selection.slots)), axis)
        plan.sweep([Store(ends, constant(_NOWHERE, Type.WHOLE))])
        plan.run(Locate(sorted_rows, end_rows))
        return _Runs(sorted_rows, origins, ends)

    def _with_flat_span(self, picked: View) -> View:
        """`picked` without blocks, and with its span as one axis. That takes a copy, unless it lies so in memory."""
        selection, axis = self._selection, self._selection.axis
        dims, end = selection.flattened(picked.dims), axis + len(selection.span)
        if not picked.is_blocked:
            innermost = min(filter(None, picked.strides[axis:end]), default=0)
            flat = picked.strided(dims, (*picked.strides[:axis], innermost, *picked.strides[end:]), picked.offset)
            if flat.split(axis, *selection.span) == picked:
                return flat
        copy = self._plan.scratch(MemoryDesc(picked.dims, picked.dtype))
        self._plan.sweep([Store(copy, load(picked, Type.BITS))])
        return copy.reshaped(dims)
