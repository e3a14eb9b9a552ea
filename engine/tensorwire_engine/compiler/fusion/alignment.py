"""Rewrites one sweep, the guest, in the axes of another, the host, so that both reach the same element together.

Reshapes, transposes and slices between the two need no case of their own: they show only in the views' strides.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..sweep import Sweep
from ..view import View


class Loop(NamedTuple):
    extent: int
    is_reduced: bool
    strides: list[int]
    """Of each of the sweep's views."""


class _Step(NamedTuple):
    """An axis of the host, or a factor of one. Each of its `extent` moves advances the guest's loops by `moves`."""

    extent: int
    moves: list[int]


class Alignment(NamedTuple):
    host: Sweep
    """With an axis split wherever it spans several of the guest's."""
    guest: Sweep
    """In the axes of that host."""


def loops_of(sweep: Sweep, leader: View) -> list[Loop]:
    """The axes in the leader's memory order, outermost first. Neighbours that are contiguous in every view are one."""
    columns, place = zip(*(view.strides for view in sweep.views), strict=True), sweep.views.index(leader)
    loops = [Loop(sweep.dims[axis], axis in sweep.reduced, list(own)) for axis, own in enumerate(columns)]
    merged: list[Loop] = []
    for loop in sorted((loop for loop in loops if loop.extent > 1), key=lambda loop: -loop.strides[place]):
        continued = [stride * loop.extent for stride in loop.strides]
        if merged and (merged[-1].is_reduced, merged[-1].strides) == (loop.is_reduced, continued):
            loop = loop._replace(extent=merged.pop().extent * loop.extent)
        merged.append(loop)
    return merged


def is_one_to_one(view: View) -> bool:
    """Whether its strides are positive, and no two of its indices share an element."""
    digits = sorted((stride, extent) for axis in view.axes for extent, stride in axis)
    reaches = [1, *(stride * extent for stride, extent in digits)]
    return not view.indexed and all(stride >= reach for (stride, _), reach in zip(digits, reaches, strict=False))


def align(host: Sweep, host_view: View, guest: Sweep, guest_view: View) -> Alignment | None:
    """Makes `guest_view`, which spans the guest, equal to `host_view`. None if strides cannot express that.

    The host's view may hold only some of the guest's elements, or repeat them.
    """
    if guest_view.dims != guest.dims or not is_one_to_one(guest_view) or host_view.indexed:
        return None
    loops, place = loops_of(guest, guest_view), guest.views.index(guest_view)
    radix = [(loop.extent, loop.strides[place]) for loop in loops]
    start = _digits(host_view.offset - guest_view.offset, radix)
    splits = [_steps(dim, stride, radix) for dim, stride in zip(host.dims, host_view.strides, strict=True)]
    if start is None or not all(splits):
        return None
    steps = list(itertools.chain(*splits))
    reduced = [axis in host.reduced for axis, split in enumerate(splits) for _ in split]
    for index, loop in enumerate(loops):
        if start[index] + sum((extent - 1) * moves[index] for extent, moves in steps) >= loop.extent:
            return None
        along = {is_reduced for is_reduced, step in zip(reduced, steps, strict=True) if step.moves[index]}
        if guest.reductions and along != {loop.is_reduced}:
            return None

    dims = tuple(step.extent for step in steps)
    if len(dims) > len(host.dims):
        host = host.with_views(lambda view: view.strided(dims, _split_strides(view, splits), view.offset))
        host = replace(host, dims=dims, reduced=tuple(itertools.compress(itertools.count(), reduced)))
    views = {}
    for index, view in enumerate(guest.views):
        strides = [loop.strides[index] for loop in loops]
        offset = view.offset + _dot(start, strides)
        views[view] = view.strided(dims, [_dot(step.moves, strides) for step in steps], offset)
    return Alignment(host, replace(guest.with_views(views.__getitem__), dims=dims, reduced=host.reduced))


def _digits(distance: int, radix: Sequence[tuple[int, int]]) -> list[int] | None:
    """The index, along loops of these (extent, stride), that lies `distance` elements from the first."""
    digits = []
    for extent, stride in radix:
        digit, distance = divmod(distance, stride)
        if not 0 <= digit < extent:
            return None
        digits.append(digit)
    return None if distance else digits


def _steps(extent: int, stride: int, radix: Sequence[tuple[int, int]]) -> list[_Step]:
    """Splits an axis where it passes from one loop to the next, outermost first. Empty if that cannot be done."""
    steps: list[_Step] = []
    while (moves := _digits(stride, radix)) is not None:
        room = min((-(-own // move) for (own, _), move in zip(radix, moves, strict=True) if move), default=extent)
        if extent <= room:
            return [_Step(extent, moves), *steps]
        if extent % room:
            break
        steps.insert(0, _Step(room, moves))
        extent, stride = extent // room, stride * room
    return []


def _split_strides(view: View, splits: Sequence[Sequence[_Step]]) -> list[int]:
    return [
        stride * math.prod(step.extent for step in split[place + 1 :])
        for stride, split in zip(view.strides, splits, strict=True)
        for place in range(len(split))
    ]


def _dot(left: Sequence[int], right: Sequence[int]) -> int:
    return sum(map(operator.mul, left, right))
