"""Cuts a sweep into tiles that fit in cache."""

from __future__ import annotations

import math

from ...compiler.expression import is_product, nodes
from ...compiler.sweep import Sweep
from ...core.layout import Dims
from ..numpy.tiling import TILE_ELEMENTS, Tiling, filled
from .loops.code import LANES

_LARGEST_TILE = 4 * TILE_ELEMENTS
_FEWEST_TILES = 32  # so that threads can share the work, unless the tiles would be tiny
_FEW_TAPS = 8
MOST_TAPS = 49
"""A compiled nest unrolls a reduction up to this long."""
_MOST_REUSED = 9
_SHORTEST_RUN = 64  # shorter contiguous runs waste memory bandwidth
_WIDEST_PARTIAL = 1024  # keeps a tile at least 64 rows high, so that its partial results stay small


def padded(count: int, unit: int = LANES) -> int:
    """Rounds `count` up to a multiple of `unit`."""
    return -(-count // unit) * unit


def reused_axes(sweep: Sweep) -> list[int]:
    """A product's short kept axes, along which one factor stays the same: a small batch, or a window's taps.

    A tile holds them whole, so that a compiled nest can unroll them and load that factor once.
    """
    products = [node.args[0] for node in sweep.reductions if is_product(node) and node.args[0].op == "mul"]
    axes: list[int] = []
    for factor in products[0].args if products else ():
        views = [view for node in nodes([factor]) if (view := node.view)]
        for axis in reversed(sweep.kept):
            is_absent = sweep.dims[axis] > 1 and not any(view.strides[axis] for view in views)
            if is_absent and sweep.size([*axes, axis]) <= _MOST_REUSED:
                axes.append(axis)
    return sorted(set(axes))


def _inner_axis(sweep: Sweep) -> int:
    """The axis to vectorize: the last, unless that is a short reduction and the largest operand runs along another."""
    last, sources = len(sweep.dims) - 1, [view for view in sweep.sources if view.buffer and 1 in view.strides]
    if not (sweep.reduced and sources and sweep.dims[last] < _FEW_TAPS):
        return last
    return max(last, max(sources, key=lambda view: view.elements).strides.index(1), key=sweep.dims.__getitem__)


def _aligned(dims: Dims, shape: Dims) -> Tiling:
    """Rounds the tile's sizes up to whole vectors and cache lines, and leaves the last tile room for a vector."""

    def rounded(dim: int, size: int) -> int:
        unit = next((unit for unit in (64, 16, 4) if size >= 3 * unit), 1)
        size = padded(size, unit)
        while 0 < dim % size < min(unit, 2 * LANES) and size < dim:
            size += unit
        return min(size, dim)

    return Tiling(dims, tuple(map(rounded, dims, shape)))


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
            return _aligned(dims, filled(dims, shape, inside_out, elements))
        if inner not in sweep.reduced:
            shape[inner] = min(dims[inner], _WIDEST_PARTIAL)
        # Fill the tile along one row first. A tile that also spanned rows would leave more partial results.
        return _aligned(dims, filled(dims, shape, (*reversed(sweep.reduced), *inside_out), TILE_ELEMENTS))
    for view in sweep.views:  # a view with another axis order should still be read in contiguous runs
        if 1 in view.strides and view.dims == dims:
            axis = view.strides.index(1)
            shape[axis] = min(dims[axis], _SHORTEST_RUN)
    return _aligned(dims, filled(dims, shape, inside_out, elements))
