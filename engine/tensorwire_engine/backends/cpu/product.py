"""Matrix products, computed one tile of the result at a time.

At each step along k, two routines pack the operands' panels into the thread's private memory, whatever their layouts,
dtypes and windows, and a third multiplies them. The epilogue then finds its tile still in cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from ...compiler.expression import Expr, Type, constant, load, memory_strides
from ...compiler.sweep import MatrixProduct, Store, Sweep
from ...compiler.view import View
from ...core.dtypes import DType
from ...core.layout import Dims
from ..numpy.device import CACHE_LINE
from ..numpy.tiling import Tiling, filled
from .blocks import Block, even_share
from .bytecode import Bytecode
from .kernel import Kernel, plain_load, routine_of
from .listing import Instruction, Loop
from .loops.code import LANES, Value
from .loops.dots import dot_for
from .loops.lanes import Lane
from .loops.library import library
from .loops.products import CHAIN, HEIGHT, carry, multiply, multiply_narrow
from .routine import LOCAL, Routine
from .steps import access_of
from .tiling import padded

_DEPTH = 256  # 8-bit products sum exactly in f32 up to this depth
_SIDE = 256  # keeps the right operand's panel in an L2 cache of 512 KiB
_FEWEST_STEPS, _MOST_PARTS = 8, 16
_SHORTEST_RUN = 4
_FEW_ROWS, _LARGE_MATRIX = 8, 2**17

# Rough costs, in multiplications: per element that is packed, transposed or read in place, and per step along k.
_PACKED, _TRANSPOSED, _STREAMED, _STEP = 10, 24, 2, 10_000


def find_product(sweep: Sweep) -> MatrixProduct | None:
    """The sweep as a matrix-matrix product. A vector, or a few, would not repay packing a large matrix: that product
    runs as a plain reduction.
    """
    product = MatrixProduct.find(sweep)
    if not (product and product.m and product.n):
        return None
    few, many = sorted(map(sweep.size, (product.m, product.n)))
    is_plain = product.node.type is Type.REAL and product.left.op == product.right.op == "load"
    return None if is_plain and few <= _FEW_ROWS and many * sweep.row_length >= _LARGE_MATRIX else product


def product_parts(sweep: Sweep, product: MatrixProduct) -> int:
    """The number of parts for split-k, which is used if k is long and the result has too few tiles for the threads."""
    steps = math.prod(_tiled(sweep, product.k, _DEPTH).counts)
    parts = max(min(steps // _FEWEST_STEPS, 4 * _SIDE**2 // sweep.rows, _MOST_PARTS), 1)
    return -(-steps // -(-steps // parts))  # so that no part is empty


def product_kernel(sweep: Sweep, product: MatrixProduct, threads: int) -> Kernel:
    product = product._replace(left=plain_load(product.left) or product.left)
    product = product._replace(right=plain_load(product.right) or product.right)
    return _Builder(sweep, min(_choices(sweep, product, threads), key=lambda choice: choice.cost)).kernel()


class _Choice(NamedTuple):
    cost: float
    product: MatrixProduct
    rows: Dims
    """A tile's extents along the axes of m."""
    columns: Dims


def _choices(sweep: Sweep, found: MatrixProduct, threads: int) -> Iterator[_Choice]:
    """The candidate tilings and their costs. Either operand may be the right one, along which the vectors run."""
    depth, repeats = min(sweep.row_length, _DEPTH), sweep.size(found.batch) * sweep.parts
    widest = _SIDE * (1 + library().processor.has("avx512f"))  # as a rule, such processors have twice that cache
    for product in (found, found._replace(left=found.right, right=found.left, m=found.n, n=found.m)):
        if sweep.dims[product.n[-1]] < _SHORTEST_RUN:  # as for the taps of a window
            product = product._replace(n=tuple(sorted(product.n, key=sweep.dims.__getitem__)))
        is_in_place = bool(_pitch_in_place(sweep, product))
        left_cost = _STREAMED if is_in_place else _packing_cost(product.left, product.k)
        area = _SIDE * widest * (1 + is_in_place)  # a packed left operand takes its share of the cache
        right_cost = _packing_cost(product.right, product.n)
        transpose_cost = 0 if product.m == found.m else _TRANSPOSED / sweep.row_length  # to transpose the result
        heights = {_tiled(sweep, product.m, most, HEIGHT) for most in _halves(2 * area // _SIDE, _SIDE // 8)}
        widths = {_tiled(sweep, product.n, most, LANES) for most in _halves(widest, _SIDE // 4)}
        for down, across in ((down, across) for down in sorted(heights) for across in sorted(widths)):
            m, n = math.prod(down.shape), math.prod(across.shape)
            step = depth * (padded(m, 2) * padded(n) + m * left_cost + n * right_cost + m * n * transpose_cost) + _STEP
            tasks = repeats * math.prod(down.counts) * math.prod(across.counts)
            if m * n <= area:
                rounds = -(-tasks // threads) + (threads > 1) / 4  # threads do not start together
                yield _Choice(rounds * step, product, down.shape, across.shape)


def _packing_cost(factor: Expr, across: Dims) -> int:
    return _TRANSPOSED if factor.view and memory_strides(factor)[across[-1]] > 2 else _PACKED


def _halves(most: int, least: int) -> list[int]:
    return [size for times in range(most.bit_length()) if (size := most >> times) >= least]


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


def _narrow_factors(product: MatrixProduct) -> tuple[Expr, Expr] | None:
    """The factors as raw bits, if they are tensors or windows that the processor can multiply as they are stored."""
    left, right = factors = product.left, product.right
    if not all(factor.op == "load" or (factor.op == "gather" and factor.args[0].data == 0) for factor in factors):
        return None
    is_in_own_type = left.data.dtype.is_floating == (product.node.type is Type.REAL)
    if not (is_in_own_type and dot_for(library().processor, left.data.dtype, right.data.dtype)):
        return None

    def raw(factor: Expr) -> Expr:
        return Expr(factor.op, Type.BITS, factor.args and (constant(0, Type.BITS), *factor.args[1:]), factor.data)

    return raw(left), raw(right)


class _Matrix(NamedTuple):
    view: View
    pitch: int
    """In elements."""
    elements: int = 0
    """Of a thread-local one, with its padding."""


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
        self._work = _elements(sweep, product)

    def kernel(self) -> Kernel:
        sweep, product, first, instructions = self._sweep, self._product, [], []
        narrow = _narrow_factors(product)
        factors, lane = narrow or (product.left, product.right), Lane(self._dtype.value)
        left_dtype, right_dtype = (factor.data.dtype if narrow else self._dtype for factor in factors)
        result = self._local(product.m, product.n, DType.S32 if narrow and lane is Lane.WHOLE else self._dtype)
        sums = load(result.view, product.node.type)
        if math.prod(_tiled(sweep, product.k, _DEPTH).counts) > CHAIN * sweep.parts:
            total = self._local(product.m, product.n, self._dtype)
            instructions.append(self._instruction(carry, (result.view.dtype, lane), [total, result], [total.elements]))
            sums += load(total.view, product.node.type)
        right = self._local(product.k, product.n, right_dtype)
        if pitch := _pitch_in_place(sweep, product):
            left = _Matrix(product.left.data, pitch)
        else:
            left = self._local(product.m, product.k, left_dtype)
            first.append(self._packing(left.view, factors[0], without=product.n))
        first.append(self._packing(right.view, factors[1], without=product.m))
        matrices, axes = [result, left, right], (product.m, product.n, product.k)
        if narrow:  # a word takes at most 2 bytes for each of its elements
            matrices += [self._local(product.m, product.k, DType.BF16), self._local(product.k, product.n, DType.S32)]
        pitches = [each.pitch * each.view.dtype.itemsize for each in matrices]
        write, variant = (multiply_narrow, (left_dtype, right_dtype)) if narrow else (multiply, (lane,))
        first.append(self._routine([*instructions, self._instruction(write, variant, matrices, pitches, axes)]))
        return Kernel(self._buffers, self._work, self._epilogue(sums), first, sweep.parts, self._bytes)

    def _local(self, down: Dims, across: Dims, dtype: DType) -> _Matrix:
        """Allocates a thread-local matrix. Its pitch is an odd number of vectors, which avoids cache-set conflicts."""
        heights, widths = ([self._tile[axis] for axis in axes] for axes in (down, across))
        pitch = padded(math.prod(widths)) | LANES
        strides = dict(zip((*down, *across), _dense_strides(heights, pitch) + _dense_strides(widths, 1), strict=True))
        offset, elements = self._bytes // dtype.itemsize, padded(math.prod(heights), HEIGHT) * pitch
        self._bytes += padded(elements * dtype.itemsize, CACHE_LINE)
        dims = self._sweep.dims
        view = View(LOCAL, dtype, (), ()).strided(dims, [strides.get(axis, 0) for axis in range(len(dims))], offset)
        return _Matrix(view, pitch, elements)

    def _steps(self, without: Dims = ()) -> Tiling:
        """The tiling into steps. Each of the axes `without` is collapsed to one element per step."""
        sizes = [(self._sweep.dims[axis], self._tile[axis], axis in without) for axis in self._order]
        dims = tuple(-(-dim // size) if is_absent else dim for dim, size, is_absent in sizes)
        return Tiling(dims, tuple(1 if is_absent else size for _, size, is_absent in sizes))

    def _packing(self, target: View, factor: Expr, without: Dims) -> Routine:
        steps = self._steps(without)
        sweep = Sweep(steps.dims, (), (Store(target, factor),)).with_views(lambda view: view.permuted(self._order))
        return routine_of(sweep, steps.shape, self._buffers, self._work)

    def _instruction(
        self,
        write: Callable[..., Value],
        variant: tuple[Hashable, ...],
        matrices: list[_Matrix],
        words: list[int],
        axes: Iterable[Dims] = (),
    ) -> Instruction:
        operands = tuple(access_of(each.view.permuted(self._order).padded(len(self._order) + 1)) for each in matrices)
        extents = tuple(tuple(map(self._order.index, own)) for own in axes)
        return Instruction(write, variant, False, False, operands, tuple(words), extents)

    def _routine(self, instructions: list[Instruction]) -> Routine:
        (dims, shape), spare = self._steps(), len(self._order)
        tiles = Tiling((*dims, 1), (*shape, 1))
        return Bytecode(Loop(None, [*instructions]), tiles, Block(spare, spare, 1, 1), self._buffers)

    def _epilogue(self, sums: Expr) -> Routine:
        """The epilogue's routine. It replaces the axes of k by one axis over the split-k parts."""
        node, kept = self._product.node, self._order[: -len(self._product.k)]
        sweep = self._sweep.with_nodes({node: sums}.get).with_views(lambda v: v.permuted(kept).padded(len(kept) + 1))
        dims = (*(self._sweep.dims[axis] for axis in kept), self._sweep.parts)
        tile = (*(self._tile[axis] for axis in kept), 1)
        return routine_of(Sweep(dims, (len(kept),), sweep.stores), tile, self._buffers, self._work)
