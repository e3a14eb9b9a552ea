"""Indices into windows along one axis, as formulas of a sweep's axes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..compiler.expression import Expr, Type, coordinate, gather, parameter, select
from ..compiler.view import View
from ..primitives.contract.windows import Window


def whole(number: int) -> Expr:
    return parameter(number, Type.WHOLE)


def counter(axis: int, size: int) -> Expr:
    return coordinate({axis: (size, 1)})


def tap_place(window: Window, count: int, axis: int, tap_axis: int) -> Expr:
    """Where each tap of each of `count` windows lies."""
    return coordinate({axis: (count, window.stride), tap_axis: (window.taps, window.dilation)}, -window.before)


def windows_of(view: View, places: Sequence[int | Expr], type: Type = Type.REAL) -> Expr:
    """As `gather`, with coordinates for indices. Windows of one tap that miss the padding are a plain slice."""
    places = list(places)
    for axis, place in enumerate(places):
        if isinstance(place, Expr) and place.data.elements == (count := max(place.data.dims)) > 0:
            along, start = place.data.dims.index(count), place.data.offset
            step = place.data.strides[along]
            if all(0 <= end < view.dims[axis] for end in (start, start + (count - 1) * step)) and count > 1:
                view, places[axis] = view.sliced(axis, start, count, step), along
    return gather(view, places, type)


def covering(window: Window, size: int, count: int, axis: int, turn_axis: int) -> tuple[Expr, Expr]:
    """For each of `size` elements, and each turn along `turn_axis`: a window that covers it, and by which tap.

    Where a turn finds none, the window is one outside the `count` that there are.
    """
    stride, dilation = whole(window.stride), whole(window.dilation)
    place = coordinate({axis: (size, 1)}, window.before)
    last = place // stride
    index = select(last < whole(count), last, whole(count - 1))
    index -= counter(turn_axis, min(-(-window.extent // window.stride), count))
    distance = place - index * stride
    tap = distance // dilation if window.dilation > 1 else distance
    is_tap = tap < whole(window.taps)
    if window.dilation > 1:
        is_tap &= distance.equals(tap * dilation)
    return select(is_tap, index, -1), tap


class Phase(NamedTuple):
    """Every stride-th element, from `start`. The same taps cover them all, so they make a dense convolution."""

    start: int
    length: int
    step: int
    taps: range
    first_window: int
    window_step: int

    def window(self, axis: int, tap_axis: int) -> Expr:
        return coordinate({axis: (self.length, 1), tap_axis: (len(self.taps), self.window_step)}, self.first_window)


def phases(window: Window, size: int) -> Iterator[Phase]:
    stride, dilation = window.stride, window.dilation
    common = math.gcd(stride, dilation)
    period = stride // common
    for start in range(min(stride, size)):
        place = start + window.before
        first = window.taps if place % common else place // common * pow(dilation // common, -1, period) % period
        taps, length = range(first, window.taps, period), len(range(start, size, stride))
        yield Phase(start, length, stride, taps, (place - first * dilation) // stride, -dilation // common)


def in_phase(phase: Sequence[Phase], axes: Sequence[int], view: View) -> View:
    """The elements of `view` that belong to this phase of each axis."""
    for axis, own in zip(axes, phase, strict=True):
        view = view.sliced(axis, own.start, own.length, own.step)
    return view
