"""Operators that read an image between its pixels, at places that the model computes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Literal

from ...core.dtypes import DType
from ...programs import functions as F
from ..values import Value
from .elementwise import rounded_once
from .indexing import positions
from .registry import operator
from .windows import Ints, geometry_of

Taps = list[tuple[Value, Value | float]]
"""Along one axis: each neighbour's place, which may lie outside the image, and its weight."""

_CUBIC = -0.75


def _nearest(place: Value) -> Taps:
    return [(F.round(place), 1.0)]


def _linear(place: Value) -> Taps:
    low = F.floor(place)
    fraction = F.subtract(place, low)
    return [(low, F.subtract(1, fraction)), (F.add(low, 1), fraction)]


def _cubic(place: Value) -> Taps:
    """Keys' kernel."""
    low, taps = F.floor(place), Taps()
    near, far = [_CUBIC + 2, -_CUBIC - 3, 0, 1], [_CUBIC, -5 * _CUBIC, 8 * _CUBIC, -4 * _CUBIC]
    for offset, (leading, *others) in zip(range(-1, 3), (far, near, near, far), strict=True):
        distance, weight = F.abs(F.subtract(F.subtract(place, low), offset)), F.full_like(place, leading, [])
        for coefficient in others:
            weight = F.add(F.multiply(weight, distance), coefficient)
        taps.append((F.add(low, offset), weight))
    return taps


_MODES: dict[str, Callable[[Value], Taps]] = {"nearest": _nearest, "linear": _linear, "cubic": _cubic}


def _sampled(x: Value, axes: Sequence[Taps]) -> Value:
    """From `[N, C, ...]` and places of `[N, 1, P]` for each spatial axis, gives `[N, C, P]`. Outside lie zeros."""
    pixels, terms = F.flatten(x, 2), []
    for taps in itertools.product(*axes):
        index, is_inside = F.full_like(x, 0, [], DType.S64), F.full_like(x, True, [], DType.BOOL)
        for (place, _), size in zip(taps, x.dims[2:], strict=True):
            whole = F.clip(F.convert(place, DType.S64), 0, size - 1)
            index, is_inside = F.add(F.multiply(index, size), whole), F.logical_and(is_inside, F.equal(whole, place))
        taken = F.take_along_axis(pixels, F.broadcast_to(index, (*x.dims[:2], index.dims[-1])))
        terms.append(reduce(F.multiply, (weight for _, weight in taps), F.where(is_inside, taken, 0)))
    return reduce(F.add, terms)


def _reflected(place: Value, low: float, high: float) -> Value:
    span = high - low
    if not span:
        return F.full_like(place, 0)
    return F.subtract(high, F.abs(F.subtract(F.remainder(F.subtract(place, low), 2 * span), span)))


@operator("GridSample")
def _grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"],
    padding_mode: Literal["zeros", "border", "reflection"],
) -> Value:
    points, axes = F.unsqueeze(F.flatten(F.widened(grid), 1, -2), 1), []
    for axis, size in enumerate(x.dims[2:]):
        low, high = (0, size - 1) if align_corners else (-0.5, size - 0.5)
        place = F.add(F.multiply(F.add(F.index(points, (..., -1 - axis)), 1), (high - low) / 2), low)
        if padding_mode == "reflection" and mode == "nearest":  # before the rounding, which decides ties
            place = _reflected(place, low, high)
        taps = _MODES[mode.removeprefix("bi")](place)
        if padding_mode == "reflection":
            taps = [(_reflected(own, low, high), weight) for own, weight in taps]
        axes.append(taps if padding_mode == "zeros" else [(F.clip(own, 0, size - 1), weight) for own, weight in taps])
    y = _sampled(F.widened(x), axes)
    return F.reshape(F.convert(y, x.dtype) if x.dtype.is_floating else F.cast(y, x.dtype), x.dims[:2] + grid.dims[1:-1])


@operator("DeformConv")
@rounded_once
def _deform_conv(
    x: Value,
    weight: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int,
    offset_group: int,
    dilations: Ints | None = None,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    (batch, channels, *sizes), kernel, counts = x.dims, weight.dims[2:], offsets.dims[2:]
    geometry, rank, images = (
        geometry_of(x, kernel, "NOTSET", pads, strides, dilations),
        len(kernel),
        batch * offset_group,
    )
    shifts, axes = F.reshape(F.widened(offsets), [images, *kernel, rank, *counts]), []
    for axis in range(rank):
        taps = F.multiply(positions(kernel[axis], axis, 2 * rank), geometry["dilation"][axis])
        starts = F.multiply(positions(counts[axis], rank + axis, 2 * rank), geometry["stride"][axis])
        regular = F.subtract(F.add(taps, starts), geometry["padding"][axis][0])
        place = F.add(F.index(shifts, (*[slice(None)] * (1 + rank), axis)), regular)
        axes.append(_linear(F.unsqueeze(F.flatten(place, 1), 1)))
    patches = _sampled(F.reshape(x, [images, channels // offset_group, *sizes]), axes)
    patches = F.multiply(patches, F.reshape(mask, [images, 1, patches.dims[2]])) if mask else patches
    filters = F.reshape(F.widened(weight), [group, weight.dims[0] // group, -1])
    y = F.matmul(filters, F.reshape(patches, [batch, group, filters.dims[2], math.prod(counts)]))
    y = F.reshape(y, [batch, weight.dims[0], *counts])
    return F.add(y, F.reshape(bias, [-1] + [1] * rank)) if bias else y
