"""Functions whose results have a size that depends on the elements.

A program's dims are fixed, so each result has a bounded size, and a count says how much of it is used.
"""

from __future__ import annotations

import math
from typing import Generic, NamedTuple

from ...core.dtypes import DType
from ...core.errors import LimitExceeded
from . import elementwise as each
from . import reductions
from .indexing import counting, gather, index, scatter
from .operand import X, full_like
from .shapes import concat, convert, flatten, pad, reshape, slice_axis, stack

_WIDEST_ROW = 1024  # each column takes a sort


def count_nonzero(x: X) -> X:
    """NaN counts."""
    return reductions.sum(convert(x, DType.BOOL))


def flat_nonzero(x: X, size: int, fill: int = -1) -> X:
    """The row-major positions of the first `size` elements that are not 0, and then `fill`."""
    is_set = flatten(convert(x, DType.BOOL))
    ranks = each.where(is_set, each.minimum(reductions.cumsum(is_set, exclusive=True), size), size)
    places = scatter(full_like(x, fill, [size + 1], DType.S64), ranks, counting(x, [*is_set.desc.dims]))
    return slice_axis(places, 0, 0, size)


def nonzero(x: X, size: int, fill: int = -1) -> X:
    """`torch.nonzero_static`: `[size, rank]`, the indices of the first elements that are not 0, and then `fill`."""
    dims, places = x.desc.dims, flat_nonzero(x, size)
    if not dims or 0 in dims:
        return full_like(x, fill, [size, len(dims)], DType.S64)
    indices = [
        each.remainder(each.floor_divide(places, math.prod(dims[axis + 1 :])), dims[axis]) for axis in range(len(dims))
    ]
    return stack([each.where(each.less(places, 0), fill, own) for own in indices], 1)


class Unique(NamedTuple, Generic[X]):
    """Of `first` and `counts`, which are as long as the input, only `count` entries are used."""

    count: X  # type: ignore[assignment]
    first: X
    """The index of each distinct slice's first occurrence, in the ascending order of the slices."""
    counts: X
    """How often each occurs."""
    inverse: X
    """For each slice of the input, its place in `first`."""


def unique(x: X) -> Unique[X]:
    """The distinct slices along the first axis. As in PyTorch, a NaN differs from every other."""
    length, width = x.desc.dims[0], math.prod(x.desc.dims[1:])
    if width > _WIDEST_ROW:
        raise LimitExceeded(
            f"unique compares slices of at most {_WIDEST_ROW:,} elements, got {width:,}", limit=_WIDEST_ROW
        )
    rows, order = reshape(x, [length, width]), counting(x, [length])
    if not length:
        return Unique(full_like(order, 0, []), order, order, order)
    for column in reversed(range(width)):  # each sort is stable
        keys = gather(index(rows, (slice(None), column)), order)
        order = gather(order, reductions.top_k(keys, length, largest=False)[1])
    ordered = gather(rows, order)
    differs = reductions.any(each.not_equal(slice_axis(ordered, 0, 1, None), slice_axis(ordered, 0, 0, -1)), 1)
    starts_run = concat([full_like(differs, True, [1]), differs])
    starts = flat_nonzero(starts_run, length + 1, length)
    return Unique(
        count_nonzero(starts_run),
        gather(pad(order, [(0, 1)]), slice_axis(starts, 0, 0, -1)),
        each.subtract(slice_axis(starts, 0, 1, None), slice_axis(starts, 0, 0, -1)),
        scatter(order, order, each.subtract(reductions.cumsum(starts_run), 1)),
    )
