"""Functions that move elements and compute nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from ...core.dtypes import INTEGERS, DType, accumulator
from ...core.errors import InvalidArguments
from ...primitives import Broadcast, Concat, Pad, Reorder, Reshape, Slice, Transpose
from ...primitives.contract.sources import SOURCES
from .operand import Axes, Scalar, X, apply, as_element, axes_of, axis_of, listed, promoted, rank_of


def convert(x: X, dtype: DType | str) -> X:
    """As `reorder` does: rounds to the nearest value of `dtype`, and saturates."""
    return x if x.desc.dtype is DType(dtype) else apply(Reorder(dst={"dtype": dtype}), src=x)


def wrapped(x: X, dtype: DType) -> X:
    """Like `convert`, but a whole number that a whole `dtype` cannot hold keeps its low bits."""
    if x.desc.dtype is dtype or x.desc.dtype.is_floating or dtype not in INTEGERS:
        return convert(x, dtype)
    return apply(Reorder(wrap=True, dst={"dtype": dtype}), src=x)


def widened(x: X) -> X:
    """In the floating dtype that ops compute in: f32, or f64 if `x` is."""
    return convert(x, accumulator(x.desc.dtype))


def detach(x: X) -> X:
    """A copy through which no gradient passes."""
    return x._run(Reorder(), {"src": x}, detach=True)["dst"]


def reshape(x: X, dims: Axes) -> X:
    """One of `dims` may be -1, for what the others leave."""
    sizes, elements = listed(dims), math.prod(x.desc.dims)
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known > 0:
        sizes[sizes.index(-1)] = elements // known
    if min(sizes, default=0) < 0 or math.prod(sizes) != elements:
        raise InvalidArguments(f"cannot reshape {list(x.desc.dims)} to {listed(dims)}")
    return x if tuple(sizes) == x.desc.dims else apply(Reshape(dst={"dims": sizes}), src=x)


def flatten(x: X, start: int = 0, end: int = -1) -> X:
    """Joins the axes from `start` to `end`, both included."""
    x = with_rank(x, 1)
    dims, first, last = x.desc.dims, axis_of(x, start), axis_of(x, end)
    if first > last:
        raise InvalidArguments(f"flatten needs a start no later than its end, got {start} and {end}")
    return reshape(x, [*dims[:first], math.prod(dims[first : last + 1]), *dims[last + 1 :]])


def with_rank(x: X, rank: int) -> X:
    """With axes of size 1 in front, if it has fewer."""
    return reshape(x, (1,) * (rank - rank_of(x)) + x.desc.dims)


def unsqueeze(x: X, axis: Axes) -> X:
    """With an axis of size 1 at each of these places of the result."""
    dims = list(x.desc.dims)
    for place in sorted(axes_of(x, axis, extra=len(listed(axis)))):
        dims.insert(place, 1)
    return reshape(x, dims)


def squeeze(x: X, axis: Axes | None = None) -> X:
    """Without the axes of size 1: all of them, or those among `axis`."""
    axes = axes_of(x, axis)
    return reshape(x, [size for place, size in enumerate(x.desc.dims) if size != 1 or place not in axes])


def transpose(x: X, axes: Sequence[int] | None = None) -> X:
    """Axis i of the result is axis `axes[i]` of `x`. Without `axes`, their order is reversed."""
    order = axes_of(x, axes)[:: -1 if axes is None else 1]
    return x if order == axes_of(x, None) else apply(Transpose(permutation=order), src=x)


def swapaxes(x: X, first: int, second: int) -> X:
    order, first, second = axes_of(x, None), axis_of(x, first), axis_of(x, second)
    order[first], order[second] = second, first
    return transpose(x, order)


def broadcast_dims(*shapes: Sequence[int]) -> tuple[int, ...]:
    columns = [set(sizes) - {1} for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(sizes) > 1 for sizes in columns):
        raise InvalidArguments(f"dims {' and '.join(str(list(dims)) for dims in shapes)} do not broadcast together")
    return tuple(min(sizes, default=1) for sizes in reversed(columns))


def broadcast_to(x: X, dims: Axes) -> X:
    sizes = tuple(listed(dims))
    x = with_rank(x, len(sizes))
    return x if x.desc.dims == sizes else apply(Broadcast(dst={"dims": sizes}), src=x)


def tile(x: X, repeats: Axes) -> X:
    """Repeats the whole of `x` along each axis, as NumPy does."""
    counts = listed(repeats)
    x = with_rank(x, len(counts))
    for axis, count in enumerate(counts, start=rank_of(x) - len(counts)):
        if count != 1:
            dims = x.desc.dims
            x = flatten(broadcast_to(unsqueeze(x, axis), [*dims[:axis], count, *dims[axis:]]), axis, axis + 1)
    return x


def sliced(x: X, slices: Sequence[slice]) -> X:
    """`x[slices]`, for the leading axes."""
    if any(taken.step == 0 for taken in slices):
        raise InvalidArguments("a slice needs a step other than 0")
    if all(range(size)[taken] == range(size) for size, taken in zip(x.desc.dims, slices, strict=False)):
        return x
    starts, stops, steps = zip(*((taken.start, taken.stop, taken.step) for taken in slices), strict=True)
    return apply(Slice(starts=starts, stops=stops, steps=steps), src=x)


def slice_axis(x: X, axis: int, start: int | None, stop: int | None, step: int | None = None) -> X:
    return sliced(x, [slice(None)] * axis_of(x, axis) + [slice(start, stop, step)])


def flip(x: X, axis: Axes | None = None) -> X:
    axes = axes_of(x, axis)
    return sliced(x, [slice(None, None, -1 if place in axes else 1) for place in range(rank_of(x))])


def split(x: X, parts: Axes, axis: int = 0) -> list[X]:
    """Into a number of equal parts, or into parts of the given sizes."""
    size = x.desc.dims[axis_of(x, axis)]
    sizes = [size // max(parts, 1)] * parts if isinstance(parts, int) else listed(parts)
    if sum(sizes) != size or min(sizes, default=-1) < 0:
        raise InvalidArguments(f"cannot split an axis of size {size} into {parts} parts")
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [slice_axis(x, axis, start, stop) for start, stop in bounds]


def concat(xs: Sequence[X], axis: int = 0) -> X:
    """Joins any number of tensors along an axis that they have."""
    if not xs:
        raise InvalidArguments("needs at least one tensor to join")
    if len(xs) > (most := len(SOURCES)):
        return concat([concat(xs[start : start + most], axis) for start in range(0, len(xs), most)], axis)
    dtype = reduce(promoted, (x.desc.dtype for x in xs))
    return apply(Concat(axis=axis, dst={"dtype": dtype}), **dict(zip(SOURCES, xs, strict=False)))


def stack(xs: Sequence[X], axis: int = 0) -> X:
    """Joins any number of tensors along a new axis."""
    return concat([unsqueeze(x, axis) for x in xs], axis)


def pad(x: X, widths: Sequence[int | Sequence[int]], mode: Any = "constant", value: Scalar = 0) -> X:
    """`widths` has an entry for each of the last axes, in their order: one number, or a pair (before, after).

    `mode` is `constant`, `reflect`, `replicate` or `circular`. A negative width crops.
    """
    before, after = sides([0] * (rank_of(x) - len(widths)) + list(widths))
    return apply(Pad(mode=mode, padding_l=before, padding_r=after, value=as_element(value, x.desc.dtype)), src=x)


def sides(widths: Sequence[int | Sequence[int]]) -> tuple[list[int], list[int]]:
    pairs = [listed(width) for width in widths]
    if any(len(pair) not in (1, 2) for pair in pairs):
        raise InvalidArguments(f"padding needs a number or a pair for each axis, got {list(widths)}")
    return [pair[0] for pair in pairs], [pair[-1] for pair in pairs]
