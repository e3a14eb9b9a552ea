"""Reads and writes a strided view of a storage, as ops on the storage's contents.

Nearly every view is a reshape, a slice, a transpose and a broadcast, which the server need not copy. The others, such
as overlapping windows, and any whose offset changes from step to step, are gathered and scattered by position.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from tensorwire_engine.core.layout import MAX_RANK
from tensorwire_engine.primitives import Iota, Scatter
from tensorwire_engine.programs import functions as F

from .._rules import RULES
from .._values import Value
from .memory import Layout

Offset = int | Value


class _Slices(NamedTuple):
    """A view as slices of the storage, once that has been reshaped to `dims`."""

    dims: list[int]
    slices: list[slice]


def read(whole: Value, stored: Layout, view: Layout, offset: Offset) -> Value:
    if _is_whole(stored, view):
        return whole
    if not view.count:
        return F.full_like(whole, 0, view.shape)
    axes, in_memory = _strided_axes(view), _in_memory_order(whole, stored)
    if cut := _as_slices(stored, view, offset):
        picked = F.sliced(F.reshape(in_memory, cut.dims), cut.slices)
    else:
        picked = F.gather(F.flatten(in_memory), _positions(whole, view, offset))
    ordered = _transposed(F.reshape(picked, [view.shape[axis] for axis in axes]), _inverse(axes))
    core = [size if axis in axes else 1 for axis, size in enumerate(view.shape)]
    return F.broadcast_to(F.reshape(ordered, core), view.shape)


def written(whole: Value, stored: Layout, view: Layout, offset: Offset, value: Value) -> Value:
    """The contents after `value` has been written to the view."""
    if _is_whole(stored, view):
        return value
    if not view.count:
        return whole
    axes, in_memory = _strided_axes(view), _in_memory_order(whole, stored)
    once = F.sliced(value, [slice(None if axis in axes else 1) for axis in range(len(view.shape))])
    ranks = [sorted(axes).index(axis) for axis in axes]
    ordered = _transposed(F.reshape(once, [view.shape[axis] for axis in sorted(axes)]), ranks)
    if cut := _as_slices(stored, view, offset):
        sizes = [len(range(size)[taken]) for size, taken in zip(*cut, strict=True)]
        new = _replaced(F.reshape(in_memory, cut.dims), cut.slices, F.reshape(ordered, sizes))
    else:
        scatter = Scatter(gradient_to_all=True)
        new = F.scattered(scatter, F.flatten(in_memory), ordered, indices=_positions(whole, view, offset))
    axes = _strided_axes(stored)
    return F.reshape(_transposed(F.reshape(new, in_memory.dims), _inverse(axes)), stored.shape)


def _is_whole(stored: Layout, view: Layout) -> bool:
    return view is stored or (view.shape, view.strides) == (stored.shape, stored.strides)


def _strided_axes(layout: Layout) -> list[int]:
    """Those along which the address changes, outermost first."""
    return [axis for axis in layout.order if layout.shape[axis] > 1 and layout.strides[axis]]


def _inverse(axes: list[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


def _transposed(x: Value, order: list[int]) -> Value:
    return x if order == sorted(order) else F.transpose(x, order)


def _in_memory_order(whole: Value, stored: Layout) -> Value:
    axes = _strided_axes(stored)
    squeezed = F.reshape(whole, [stored.shape[axis] for axis in sorted(axes)])
    return _transposed(squeezed, [sorted(axes).index(axis) for axis in axes])


def _as_slices(stored: Layout, view: Layout, offset: Offset) -> _Slices | None:
    """Writes an address in mixed radix, with a digit for each axis of the view. None if a digit would carry."""
    if not isinstance(offset, int):
        return None
    if len(stored.shape) == 1 and view.is_dense:  # with no reshape between them, writes to a flat buffer join into one
        return _Slices([stored.count], [slice(offset, offset + view.count, 1)])
    cut, outer = _Slices([], []), stored.count
    for axis in _strided_axes(view):
        weight = math.gcd(view.strides[axis], outer)
        start, step = offset % outer // weight, view.strides[axis] // weight
        last = start + (view.shape[axis] - 1) * step
        if last >= outer // weight:
            return None
        cut.dims.append(outer // weight)
        cut.slices.append(slice(start, last + 1, step))
        outer = weight
    if outer > 1:
        cut.dims.append(outer)
        cut.slices.append(slice(offset % outer, offset % outer + 1, 1))
    return cut if len(cut.dims) <= MAX_RANK else None


def _positions(beside: Value, view: Layout, offset: Offset) -> Value:
    """The address of each element, with the view's axes in memory order."""
    axes = _strided_axes(view)
    positions = F.full_like(beside, offset, (), "s64") if isinstance(offset, int) else offset
    for place, axis in enumerate(axes):
        steps = beside._run(Iota(step=view.strides[axis], dst={"dims": [view.shape[axis]]}), {})["dst"]
        positions = F.add(positions, F.reshape(steps, [-1] + [1] * (len(axes) - place - 1)))
    return positions


def _replaced(x: Value, slices: list[slice], part: Value, axis: int = 0) -> Value:
    if x.dims == part.dims:
        return part
    own = slices[axis]
    inner = _replaced(F.slice_axis(x, axis, own.start, own.stop, own.step), slices, part, axis + 1)
    if inner.dims == x.dims:
        return inner
    result: Value = RULES[torch.ops.aten.slice_scatter.default](x, inner, axis, own.start, own.stop, own.step)
    return result
