"""Reduces a tile along its rows, and merges the results of a row's tiles. Reals are accumulated in f64."""

from __future__ import annotations

import math

import numpy as np

from ...compiler.expression import Expr, Type, WindowedTerm
from ...compiler.sweep import MatrixProduct, Sweep
from ...core.dtypes import Array
from ...core.layout import Dims
from .tile import Tile
from .tiling import TILE_ELEMENTS, boxes, filled

_MERGES: dict[str, np.ufunc] = {"sum": np.add, "product": np.multiply, "largest": np.maximum, "smallest": np.minimum}


def reduced(node: Expr, tile: Tile, product: MatrixProduct | None) -> Array:
    """Reduces one tile. Moments come as three stacked arrays: the count, the mean and the sum of squared deviations."""
    axes, dtype = tile.sweep.reduced, np.int64 if node.type is Type.WHOLE else np.float64
    if product:
        sums = _multiplied(product, tile, dtype)
        # Matmul also multiplied the padding, and 0 · ∞ is NaN.
        is_suspect = WindowedTerm.of(node.args[0]) and np.isnan(sums).any()
        return _term_by_term(node, tile) if is_suspect else sums
    values = np.broadcast_to(tile[node.args[0]].astype(dtype, copy=False), tile.shape)
    if node.op != "moments":
        return np.asarray(_MERGES[node.op].reduce(values, axes, keepdims=True))
    mean = values.mean(axes, keepdims=True)
    spread = np.square(values - mean).sum(axes, keepdims=True)
    return np.stack([np.full_like(mean, values.size // mean.size), mean, spread])


def merged(node: Expr, first: Array, second: Array) -> Array:
    if node.op != "moments":
        return np.asarray(_MERGES[node.op](first, second))
    (count, mean, spread), (other_count, other_mean, other_spread) = first, second
    distance, share = other_mean - mean, other_count / (count + other_count)
    return np.stack([count + other_count, mean + distance * share, spread + other_spread + distance**2 * count * share])


def finished(node: Expr, total: Array, sweep: Sweep) -> Array:
    return total if node.type is Type.WHOLE else total.astype(sweep.real.numpy)


def _term_by_term(node: Expr, tile: Tile) -> Array:
    axes = tile.sweep.reduced
    thinnest = [1 if axis in axes else size for axis, size in enumerate(tile.shape)]
    shape = filled(tile.shape, thinnest, reversed(axes), TILE_ELEMENTS)
    return np.asarray(sum(reduced(node, tile.part(box), None) for box in boxes(tile.box, shape, axes)))


def _multiplied(product: MatrixProduct, tile: Tile, dtype: type) -> Array:
    """`[batch, m, k] @ [batch, k, n]`, where each of those sizes spans some of the tile's axes."""
    batch, m, n, k = product.batch, product.m, product.n, product.k

    def matrices(factor: Expr, rows: Dims, columns: Dims, absent: Dims) -> Array:
        shape = [1 if axis in absent else size for axis, size in enumerate(tile.shape)]
        values = np.broadcast_to(tile[factor], shape).transpose(*batch, *rows, *columns, *absent)
        sizes = [math.prod(shape[axis] for axis in axes) for axes in (batch, rows, columns)]
        return values.astype(dtype, order="C").reshape(sizes)

    sums = matrices(product.left, m, k, absent=n) @ matrices(product.right, k, n, absent=m)
    order = [*batch, *m, *n, *k]
    return sums.reshape([1 if axis in k else tile.shape[axis] for axis in order]).transpose(np.argsort(order).tolist())
