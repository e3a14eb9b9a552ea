"""Runs a sweep: cuts it into tiles, and walks along the rows once for each level of nested reductions."""

from __future__ import annotations

import math

import numpy as np

from ...compiler.device import Buffers, Queue
from ...compiler.expression import Expr
from ...compiler.sweep import MatrixProduct, Sweep
from ...core.layout import Dims
from .reductions import finished, merged, reduced
from .tile import Tile, Values
from .tiling import TILE_ELEMENTS, Box, boxes, filled

WORKING_BYTES = 2**23
"""Bounds the total size of a tile's arrays. Anything that grows with a tensor is in the booked scratchpad."""


class Evaluator:
    """One sweep, with its tile shape chosen and ready to run."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._product = MatrixProduct.find(sweep)
        self._shape = _tile_shape(sweep, self._product)
        self._row_stores = [store for store in sweep.stores if sweep.is_per_row(store.view)]
        self._element_stores = [store for store in sweep.stores if store not in self._row_stores]

    def run(self, _: Queue, buffers: Buffers) -> None:
        sweep = self._sweep
        with np.errstate(all="ignore"):  # infinities and NaN are results like any other
            for rows in boxes(tuple(map(range, sweep.dims)), self._shape, sweep.kept):
                known: Values = {}
                for depth in range(max(sweep.depth.values()) + 1):
                    known |= self._walk_rows(depth, rows, buffers, known)
                tile = Tile(sweep, rows, buffers, known)
                for store in self._row_stores:
                    tile.store(store)

    def _walk_rows(self, depth: int, rows: Box, buffers: Buffers, known: Values) -> Values:
        """Walks along the rows once. Performs the stores that `known` allows, and returns the next level's
        reductions.
        """
        sweep = self._sweep
        stores = [store for store in self._element_stores if sweep.depth[store.value] == depth]
        reductions = [node for node in sweep.reductions if sweep.depth[node] == depth + 1]
        totals: dict[Expr, np.ndarray] = {}
        for box in boxes(rows, self._shape, sweep.reduced) if stores or reductions else ():
            tile = Tile(sweep, box, buffers, known)
            for store in stores:
                tile.store(store)
            for node in reductions:
                part = reduced(node, tile, self._product)
                totals[node] = merged(node, totals[node], part) if node in totals else part
        return {node: finished(node, total, sweep) for node, total in totals.items()}


def _tile_shape(sweep: Sweep, product: MatrixProduct | None) -> Dims:
    """Tiles follow memory order. For a product, only the operands and the result count, since no term is stored."""
    dims, shape = sweep.dims, (1,) * len(sweep.dims)
    elements = min(WORKING_BYTES // (8 * len(sweep.nodes)), TILE_ELEMENTS)
    if not product:
        return filled(dims, shape, reversed(range(len(dims))), elements)

    def widen(axes: Dims, most: int) -> int:
        nonlocal shape
        shape = filled(dims, shape, reversed(axes), most * math.prod(shape))
        return math.prod(shape[axis] for axis in axes)

    m, n = widen(product.m, math.isqrt(elements)), widen(product.n, math.isqrt(elements))
    k = widen(product.k, elements // max(m, n))
    widen(product.batch, elements // max(m * k, k * n, m * n))
    return shape
