"""Turns a sweep over any layouts into plain nested loops, so that devices meet nothing but strides.

A blocked axis is split into one loop for each block. The loops are then put in memory order, and neighbours that are
contiguous in every view are merged.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

from ..core.layout import offset_along
from .sweep import Sweep
from .view import View


class _Run(NamedTuple):
    """Indices of one axis, from `start`, that loops of these (extent, step) cover, outermost first."""

    start: int
    loops: list[tuple[int, int]]


class _Loop(NamedTuple):
    extent: int
    reduced: bool
    strides: list[int]


def count_boxes(sweep: Sweep) -> float:
    """How many loop nests cover the sweep: one, unless a last block is partly filled. Infinite if blocks disagree."""
    runs = [_runs(sweep, axis) for axis in range(len(sweep.dims))]
    return math.prod(len(axis) or math.inf for axis in runs)


def boxes(sweep: Sweep) -> list[Sweep]:
    """Sweeps of rank 1 or more, without blocks and in memory order, that together do the work of `sweep`."""
    return [_box(sweep, runs) for runs in itertools.product(*(_runs(sweep, axis) for axis in range(len(sweep.dims))))]


def _runs(sweep: Sweep, axis: int) -> list[_Run]:
    steps = {1}
    for view in sweep.views:
        steps.update(itertools.accumulate((digit.extent for digit in view.axes[axis][:-1]), int.__mul__))
    descending = sorted(steps, reverse=True)
    if any(outer % inner for outer, inner in itertools.pairwise(descending)):
        return []
    runs, start = [], 0
    for place, step in enumerate(descending):
        if count := (sweep.dims[axis] - start) // step:
            whole_blocks = [(outer // inner, inner) for outer, inner in itertools.pairwise(descending[place:])]
            runs.append(_Run(start, [(count, step), *whole_blocks]))
            start += count * step
    return runs


def _box(sweep: Sweep, runs: tuple[_Run, ...]) -> Sweep:
    views = sweep.views
    loops = [
        _Loop(extent, axis in sweep.reduced, [offset_along(view.axes[axis], step) for view in views])
        for axis, run in enumerate(runs)
        for extent, step in run.loops
        if extent > 1
    ]
    leader = views.index(_leader(sweep))
    loops = _merged(sorted(loops, key=lambda loop: -abs(loop.strides[leader] or math.inf)))
    dims = tuple(loop.extent for loop in loops) or (1,)

    def walk(view: View) -> View:
        start = sum(offset_along(digits, run.start) for digits, run in zip(view.axes, runs, strict=True))
        index = views.index(view)
        return view.strided(dims, [loop.strides[index] for loop in loops] or [0], view.offset + start)

    return replace(sweep.with_views(walk), dims=dims, reduced=tuple(i for i, loop in enumerate(loops) if loop.reduced))


def _leader(sweep: Sweep) -> View:
    """The view whose memory order the loops follow: one that spans the sweep if there is any, else the result.

    Rows that are looked up and then summed, such as the keys in a paged cache, also count as spanning it.
    """
    spanning = (view for view in sweep.views if view.buffer and view.dims == sweep.dims)
    summed = (view for view in sweep.looked_up if any(view.strides[axis] == 1 for axis in sweep.reduced))
    return next(itertools.chain(spanning, summed), sweep.views[0])


def _merged(loops: list[_Loop]) -> list[_Loop]:
    merged: list[_Loop] = []
    for loop in loops:
        continued = [stride * loop.extent for stride in loop.strides]
        if merged and merged[-1].reduced == loop.reduced and merged[-1].strides == continued:
            loop = loop._replace(extent=merged.pop().extent * loop.extent)
        merged.append(loop)
    return merged
