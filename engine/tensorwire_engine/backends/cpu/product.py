"""Matrix products, computed one tile of the result at a time.

At each step along k, two routines pack the operands' panels into the thread's private memory, whatever their layouts,
dtypes and windows, and a third multiplies them. The epilogue then finds its tile still in cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...compiler.expression import Expr, Type, load, memory_strides
from ...compiler.sweep import MatrixProduct, Store, Sweep
from ...compiler.view import View
from ...core.dtypes import DType
from ...core.layout import Dims
from ..numpy.tiling import Tiling, filled
from .blocks import Block, even_share, padded
from .listing import Instruction, Loop
from .loops.code import LANES, Value
from .loops.lanes import Lane
from .loops.products import CHAIN, HEIGHT, carry, multiply
from .program import Program
from .routine import LOCAL, Routine, plain_load, routine_of
from .steps import access_of

_DEPTH = 256  # 8-bit products sum exactly in f32 up to this depth
_SIDE = 256  # keeps the right operand's panel in the L2 cache
_FEWEST_STEPS, _MOST_PARTS = 8, 16
_SHORTEST_RUN = 4

# Rough costs, in multiplications: per element that is packed, transposed or read in place, and per step along k.
_PACKED, _TRANSPOSED, _STREAMED, _STEP = 10, 24, 2, 10_000


def find_product(sweep: Sweep) -> MatrixProduct | None:
    """The sweep as a matrix-matrix product. A matrix-vector product reuses nothing, so it runs as a plain reduction."""
    product = MatrixProduct.find(sweep)
    return product if product and product.m and product.n else None


def product_parts(sweep: Sweep, product: MatrixProduct) -> int:
    """The number of parts for split-k, which is used if k is long and the result has too few tiles for the threads."""
    steps = math.prod(_tiled(sweep, product.k, _DEPTH).counts)
    parts = max(min(steps // _FEWEST_STEPS, 4 * _SIDE**2 // sweep.rows, _MOST_PARTS), 1)
    return -(-steps // -(-steps // parts))  # so that no part is empty


def product_program(sweep: Sweep, product: MatrixProduct, threads: int) -> Program:
    product = product._replace(left=plain_load(product.left) or product.left)
    product = product._replace(right=plain_load(product.right) or product.right)
    return _Builder(sweep, min(_choices(sweep, product, threads), key=lambda choice: choice.cost)).program()


class _Choice(NamedTuple):
    cost: float
    product: MatrixProduct
    rows: Dims
    """A tile's extents along the axes of m."""
    columns: Dims


def _choices(sweep: Sweep, found: MatrixProduct, threads: int) -> Iterator[_Choice]:
    """The candidate tilings and their costs. Either operand may be the right one, along which the vectors run."""
    depth, repeats = min(sweep.row_length, _DEPTH), sweep.size(found.batch) * sweep.parts
    for product in (found, found._replace(left=found.right, right=found.left, m=found.n, n=found.m)):
        if sweep.dims[product.n[-1]] < _SHORTEST_RUN:  # as for the taps of a window
            product = product._replace(n=tuple(sorted(product.n, key=sweep.dims.__getitem__)))
        left_cost = _STREAMED if _pitch_in_place(sweep, product) else _packing_cost(product.left, product.k)
        right_cost = _packing_cost(product.right, product.n)
        transpose_cost = 0 if product.m == found.m else _TRANSPOSED / sweep.row_length  # to transpose the result
        heights = {_tiled(sweep, product.m, most, HEIGHT) for most in _halves(2 * _SIDE, 5)}
        widths = {_tiled(sweep, product.n, most, LANES) for most in _halves(_SIDE, 3)}
        for down, across in ((down, across) for down in sorted(heights) for across in sorted(widths)):
            m, n = math.prod(down.shape), math.prod(across.shape)
            step = depth * (padded(m, 2) * padded(n) + m * left_cost + n * right_cost + m * n * transpose_cost) + _STEP
            tasks = repeats * math.prod(down.counts) * math.prod(across.counts)
            if m * n <= _SIDE**2:
                rounds = -(-tasks // threads) + (threads > 1) / 4  # threads do not start together
                yield _Choice(rounds * step, product, down.shape, across.shape)


def _packing_cost(factor: Expr, across: Dims) -> int:
    return _TRANSPOSED if factor.view and memory_strides(factor)[across[-1]] > 2 else _PACKED


def _halves(most: int, count: int) -> list[int]:
    return [max(most >> times, 1) for times in range(count)]


def _tiled(sweep: Sweep, axes: Dims, most: int, unit: int = 1) -> Tiling:
    """Tiles these axes. Only the outermost axis of a tile can be ragged, so a partial tile is a prefix of a full
    one.
    """
    dims = tuple(sweep.dims[axis] for axis in axes)
    if dims[-1] > most >= unit:
        return Tiling(dims, (*[1] * len(dims[:-1]), even_share(dims[-1], padded(most, unit), unit)))
    return Tiling(dims, filled(dims, [1] * len(dims), reversed(range(len(dims))), most))


def _pitch_in_place(sweep: Sweep, product: MatrixProduct) -> int | None:
    """The left operand's row pitch, if it is an f32 matrix with contiguous rows and so needs no packing."""
    view = product.left.view
    if product.left.op != "load" or not view or view.dtype is not DType.F32 or product.node.type is not Type.REAL:
        return None
    strides = view.strides
    pitch = strides[product.m[-1]]
    wanted = _dense_strides([sweep.dims[axis] for axis in product.m], pitch) + _dense_strides(
        [sweep.dims[a] for a in product.k], 1
    )
    return pitch if [strides[axis] for axis in (*product.m, *product.k)] == wanted else None


def _elements(sweep: Sweep, product: MatrixProduct) -> int:
    """The product's cost, as the number of elements in a simple sweep that takes as long."""
    factors = sweep.size((*product.batch, *product.k)) * (sweep.size(product.m) + sweep.size(product.n))
    return sweep.rows + factors // 2 + sweep.rows * sweep.row_length // (2 * LANES)


def _dense_strides(shape: list[int] | Dims, step: int) -> list[int]:
    return [step * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class _Builder:
    """Builds the routines of a product. Steps are numbered along the batch axes, then m, n and k."""

    def __init__(self, sweep: Sweep, choice: _Choice) -> None:
        self._sweep = sweep
        self._product = product = choice.product
        self._order = (*product.batch, *product.m, *product.n, *product.k)
        shape = (*[1] * len(product.batch), *choice.rows, *choice.columns, *_tiled(sweep, product.k, _DEPTH).shape)
        self._tile = dict(zip(self._order, shape, strict=True))
        self._dtype = product.node.type.dtype(sweep.real)
        self._buffers: list[str] = []
        self._bytes = 0

    def program(self) -> Program:
        sweep, product, first, instructions = self._sweep, self._product, [], []
        result, result_pitch = self._local_matrix(product.m, product.n)
        sums = load(result, product.node.type)
        if math.prod(_tiled(sweep, product.k, _DEPTH).counts) > CHAIN * sweep.parts:
            total, _ = self._local_matrix(product.m, product.n)
            instructions.append(self._instruction(carry, [total, result], [total.offset - result.offset]))
            sums += load(total, product.node.type)
        right, right_pitch = self._local_matrix(product.k, product.n)
        if left_pitch := _pitch_in_place(sweep, product):
            left = product.left.data
        else:
            left, left_pitch = self._local_matrix(product.m, product.k)
            first.append(self._packing(left, product.left, without=product.n))
        first.append(self._packing(right, product.right, without=product.m))
        pitches = [pitch * self._dtype.itemsize for pitch in (result_pitch, left_pitch, right_pitch)]
        instructions.append(
            self._instruction(multiply, [result, left, right], pitches, product.m, product.n, product.k)
        )
        first.append(self._routine(instructions))
        return Program(self._buffers, _elements(sweep, product), self._epilogue(sums), first, sweep.parts, self._bytes)

    def _local_matrix(self, down: Dims, across: Dims) -> tuple[View, int]:
        """Allocates a thread-local matrix. Its pitch is an odd number of vectors, which avoids cache-set conflicts."""
        heights, widths = ([self._tile[axis] for axis in axes] for axes in (down, across))
        pitch = padded(math.prod(widths)) | LANES
        strides = dict(zip((*down, *across), _dense_strides(heights, pitch) + _dense_strides(widths, 1), strict=True))
        offset = self._bytes // self._dtype.itemsize
        self._bytes += padded(math.prod(heights), HEIGHT) * pitch * self._dtype.itemsize
        dims = self._sweep.dims
        view = View(LOCAL, self._dtype, (), ()).strided(dims, [strides.get(a, 0) for a in range(len(dims))], offset)
        return view, pitch

    def _steps(self, without: Dims = ()) -> Tiling:
        """The tiling into steps. Each of the axes `without` is collapsed to one element per step."""
        sizes = [(self._sweep.dims[axis], self._tile[axis], axis in without) for axis in self._order]
        dims = tuple(-(-dim // size) if is_absent else dim for dim, size, is_absent in sizes)
        return Tiling(dims, tuple(1 if is_absent else size for _, size, is_absent in sizes))

    def _packing(self, target: View, factor: Expr, without: Dims) -> Routine:
        steps = self._steps(without)
        sweep = Sweep(steps.dims, (), (Store(target, factor),)).with_views(lambda view: view.permuted(self._order))
        return routine_of(sweep, steps.shape, self._buffers)

    def _instruction(
        self, write: Callable[..., Value], views: list[View], words: list[int], *axes: Dims
    ) -> Instruction:
        operands = tuple(access_of(view.permuted(self._order).padded(len(self._order) + 1)) for view in views)
        extents = tuple(tuple(map(self._order.index, own)) for own in axes)
        return Instruction(write, (Lane(self._dtype.value),), False, False, operands, tuple(words), extents)

    def _routine(self, instructions: list[Instruction]) -> Routine:
        (dims, shape), spare = self._steps(), len(self._order)
        tiles = Tiling((*dims, 1), (*shape, 1))
        return Routine(Loop(None, [*instructions]), tiles, Block(spare, spare, 1, 1), self._buffers)

    def _epilogue(self, sums: Expr) -> Routine:
        """The epilogue's routine. It replaces the axes of k by one axis over the split-k parts."""
        node, kept = self._product.node, self._order[: -len(self._product.k)]
        sweep = self._sweep.with_nodes({node: sums}.get).with_views(lambda v: v.permuted(kept).padded(len(kept) + 1))
        dims = (*(self._sweep.dims[axis] for axis in kept), self._sweep.parts)
        tile = (*(self._tile[axis] for axis in kept), 1)
        return routine_of(Sweep(dims, (len(kept),), sweep.stores), tile, self._buffers)
