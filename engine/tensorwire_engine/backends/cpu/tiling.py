"""Cuts a sweep into tiles that fit in cache."""

from __future__ import annotations

import math

from ...compiler.sweep import Sweep
from ..numpy.tiling import TILE_ELEMENTS, Tiling, filled

_LARGEST_TILE = 4 * TILE_ELEMENTS
_FEWEST_TILES = 32  # so that threads can share the work, unless the tiles would be tiny
_FEW_TAPS = 8
_SHORTEST_RUN = 64  # shorter contiguous runs waste memory bandwidth
_WIDEST_PARTIAL = 1024  # keeps a tile at least 64 rows high, so that its partial results stay small


def _inner_axis(sweep: Sweep) -> int:
    """The axis to vectorize: the last, unless that is a short reduction and the largest operand runs along another."""
    last, sources = len(sweep.dims) - 1, [view for view in sweep.sources if view.buffer and 1 in view.strides]
    if not (sweep.reduced and sources and sweep.dims[last] < _FEW_TAPS):
        return last
    return max(last, max(sources, key=lambda view: view.elements).strides.index(1), key=sweep.dims.__getitem__)


def tiling(sweep: Sweep) -> Tiling:
    """Chooses a sweep's tile shape. A tile holds whole rows of a reduction if they fit."""
    dims, inner = sweep.dims, _inner_axis(sweep)
    inside_out = [inner, *(axis for axis in reversed(range(len(dims))) if axis != inner)]
    shape = [1] * len(dims)
    elements = min(max(math.prod(dims) // _FEWEST_TILES, TILE_ELEMENTS // 8), TILE_ELEMENTS)
    if sweep.reduced:
        # Rows that are read only once need not stay in cache, so long contiguous runs matter more.
        is_read_once = max(sweep.depth.values()) < 2 and all(sweep.is_per_row(view) for view, _ in sweep.stores)
        run = 1 if inner in sweep.reduced else min(dims[inner], _WIDEST_PARTIAL if is_read_once else _SHORTEST_RUN)
        if sweep.row_length * run <= _LARGEST_TILE:
            shape = [dim if axis in sweep.reduced else run if axis == inner else 1 for axis, dim in enumerate(dims)]
            return Tiling(dims, filled(dims, shape, inside_out, elements))
        if inner not in sweep.reduced:
            shape[inner] = min(dims[inner], _WIDEST_PARTIAL)
        # Fill the tile along one row first. A tile that also spanned rows would leave more partial results.
        return Tiling(dims, filled(dims, shape, (*reversed(sweep.reduced), *inside_out), TILE_ELEMENTS))
    for view in sweep.views:  # a view with another axis order should still be read in contiguous runs
        if 1 in view.strides and view.dims == dims:
            axis = view.strides.index(1)
            shape[axis] = min(dims[axis], _SHORTEST_RUN)
    return Tiling(dims, filled(dims, shape, inside_out, elements))
