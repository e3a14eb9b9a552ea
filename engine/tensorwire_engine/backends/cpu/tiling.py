"""Cuts a sweep into tiles that fit in cache."""

from __future__ import annotations

import math

from ...compiler.expression import Expr, is_product, nodes
from ...compiler.sweep import Sweep
from ...compiler.view import View
from ...core.layout import Dims
from ..numpy.tiling import TILE_ELEMENTS, Tiling, filled
from .loops.code import LANES

_LARGEST_TILE = 4 * TILE_ELEMENTS
_FEWEST_TILES = 32  # so that threads can share the work, unless the tiles would be tiny
_FEW_TAPS = 8
MOST_TAPS = 49
"""A compiled nest unrolls a reduction up to this long."""
_MOST_REUSED = 9
LONGEST_CHAIN = 256
"""Of products that are summed in f32, one after another."""
_FEWEST_ROWS = 16  # of a contraction's tile, so that several can share each load of its vector
_SHORTEST_RUN = 64  # shorter contiguous runs waste memory bandwidth
_WIDEST_PARTIAL = 1024  # keeps a tile at least 64 rows high, so that its partial results stay small


def padded(count: int, unit: int = LANES) -> int:
    """Rounds `count` up to a multiple of `unit`."""
    return -(-count // unit) * unit


def is_contraction(sweep: Sweep) -> bool:
    """Whether all that it does is to sum products in which some values serve several sums.

    Matrix-vector products and depthwise convolutions do, whether or not they are marked as matrix products.
    """
    if not sweep.reductions or not all(sweep.is_per_row(view) for view, _ in sweep.stores):
        return False
    if not all(node.op == "sum" and node.args[0].op == "mul" and sweep.depth[node] == 1 for node in sweep.reductions):
        return False
    along_rows = [view for view in _views(sweep.reductions[0]) if view.buffer and not sweep.is_per_row(view)]
    is_shared = any(sweep.dims[axis] > 1 and not view.strides[axis] for view in along_rows for axis in sweep.kept)
    return is_shared or is_product(sweep.reductions[0])


def reused_axes(sweep: Sweep) -> list[int]:
    """A contraction's short kept axes, along which one factor stays the same: a small batch, or a window's taps.

    A tile holds them whole, so that a compiled nest can unroll them and load that factor once.
    """
    axes: list[int] = []
    for views in map(_views, sweep.reductions[0].args[0].args) if is_contraction(sweep) else ():
        for axis in reversed(sweep.kept):
            is_absent = sweep.dims[axis] > 1 and not any(view.strides[axis] for view in views)
            if is_absent and axis not in axes and sweep.size([*axes, axis]) <= _MOST_REUSED:
                axes.append(axis)
    return sorted(axes)


def _views(formula: Expr) -> list[View]:
    return [view for node in nodes([formula]) if (view := node.view)]


def _inner_axis(sweep: Sweep) -> int:
    """The axis to vectorize: the last, unless the largest operand runs along another that suits a reduction better."""
    last, sources = len(sweep.dims) - 1, [view for view in sweep.sources if view.buffer and 1 in view.strides]
    if not (sweep.reduced and sources):
        return last
    own = max(sources, key=lambda view: view.elements * math.prod(each.extent for each in view.indexed)).strides.index(
        1
    )
    if sweep.dims[own] >= LANES and is_contraction(sweep):
        return own
    return max(last, own, key=sweep.dims.__getitem__) if sweep.dims[last] < _FEW_TAPS else last


def _aligned(dims: Dims, shape: Dims) -> Tiling:
    """Rounds the tile's sizes up to whole vectors and cache lines, and leaves the last tile room for a vector."""

    def rounded(dim: int, size: int) -> int:
        unit = next((unit for unit in (64, 16, 4) if size >= 3 * unit), 1)
        size = padded(size, unit)
        while 0 < dim % size < min(unit, 2 * LANES) and size < dim:
            size += unit
        return min(size, dim)

    return Tiling(dims, tuple(map(rounded, dims, shape)))


def _contraction_tiling(sweep: Sweep, inside_out: list[int]) -> Tiling:
    """Sized by the larger factor, which streams from memory once."""
    inner, whole = inside_out[0], set(reused_axes(sweep)) - {inside_out[0]}
    dims = tuple(1 if axis in whole else dim for axis, dim in enumerate(sweep.dims))
    run = filled(dims, [1] * len(dims), [inner], 1 if inner in sweep.reduced else _WIDEST_PARTIAL)
    most = _LARGEST_TILE if inner in sweep.reduced else LONGEST_CHAIN * 3 // 4 * run[inner]  # leaves room to round up
    row = filled(dims, run, [axis for axis in inside_out if axis in sweep.reduced], most)
    rows = _FEWEST_ROWS if inner in sweep.reduced else 1
    elements = max(min(math.prod(dims) // _FEWEST_TILES, TILE_ELEMENTS), rows * math.prod(row))
    shape = filled(dims, row, [axis for axis in inside_out if axis in sweep.kept], elements)
    return _aligned(sweep.dims, tuple(sweep.dims[axis] if axis in whole else size for axis, size in enumerate(shape)))


def tiling(sweep: Sweep) -> Tiling:
    """Chooses a sweep's tile shape. A tile holds whole rows of a reduction if they fit."""
    dims, inner = sweep.dims, _inner_axis(sweep)
    inside_out = [inner, *(axis for axis in reversed(range(len(dims))) if axis != inner)]
    shape = [1] * len(dims)
    elements = min(max(math.prod(dims) // _FEWEST_TILES, TILE_ELEMENTS // 8), TILE_ELEMENTS)
    if math.prod(dims) > _LARGEST_TILE and sweep.row_length > MOST_TAPS and is_contraction(sweep):
        return _contraction_tiling(sweep, inside_out)
    if sweep.reduced:
        # Rows that are read only once need not stay in cache, so long contiguous runs matter more.
        is_read_once = max(sweep.depth.values()) < 2 and all(sweep.is_per_row(view) for view, _ in sweep.stores)
        room = min(math.prod(dims) // _FEWEST_TILES, _LARGEST_TILE) // sweep.row_length
        widest = _WIDEST_PARTIAL if is_read_once or room >= dims[inner] else _SHORTEST_RUN
        run = 1 if inner in sweep.reduced else min(dims[inner], widest)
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
