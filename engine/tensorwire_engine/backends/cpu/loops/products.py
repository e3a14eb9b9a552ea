"""The GEMM microkernel: multiplies two matrices whose rows are contiguous.

Every sum runs through k in order, whatever its row and column, so results do not depend on the tiling.
"""

from __future__ import annotations

from typing import NamedTuple

from .code import F32, I32, I64, LANES, Code, Value, Variable
from .interpreter import Instruction
from .lanes import Lane

HEIGHT = 6
"""The number of rows accumulated in registers at once. The result's buffer is padded to a multiple of this."""
CHAIN = 32
"""The number of steps along k that are accumulated in sequence. A longer sum needs `carry`."""
_LAST_HEIGHT = 4
_EXACT = 2**24  # f32 represents every integer up to this


class _Matrix(NamedTuple):
    start: Value
    pitch: Value

    def row(self, index: Value) -> Value:
        return self.start + index * self.pitch


class _Product(NamedTuple):
    result: _Matrix
    left: _Matrix
    right: _Matrix
    rows: Value
    columns: Value
    depth: Value
    adds: Value


def multiply(code: Code, lane: Lane) -> Value:
    """Multiplies two operands into the result, accumulating after the first step of a chain.

    The instruction holds the result, both operands, their three pitches, and the axes of m, n and k. Rows of the result
    and of the right operand are padded to whole vectors. Integer operands may be overwritten.
    """
    instruction = Instruction(code)
    starts = [instruction.operand().start for _ in range(3)]
    result, left, right = (_Matrix(start, instruction.next()) for start in starts)
    rows, columns, depth = (instruction.elements() for _ in range(3))
    product = _Product(result, left, right, rows, columns, depth, instruction.frame.load() % CHAIN > 0)
    _zero_row_tails(code, right, depth, columns, lane)
    if lane is Lane.REAL:
        _multiply_floats(code, product, lane)
        return instruction.address
    _zero_row_tails(code, left, rows, depth, lane)
    largest_sum = _magnitude_bound(code, left, rows, depth) * _magnitude_bound(code, right, depth, columns) * depth
    with code.either(largest_sum <= _EXACT) as (is_exact, is_too_large):
        with is_exact:
            _convert_to_f32(code, left, rows, depth)
            _convert_to_f32(code, right, depth, columns)
            _multiply_floats(code, product, lane)
        with is_too_large:
            _multiply_integers(code, product)
    return instruction.address


def carry(code: Code, lane: Lane) -> Value:
    """Before each new chain, adds the last chain's result to a total. The instruction holds both, and their length."""
    instruction = Instruction(code)
    total, result, elements = instruction.operand().start, instruction.operand().start, instruction.next()
    turn = instruction.frame.load()
    with code.when((turn % CHAIN).equals(0)), code.count(elements * lane.size, LANES * lane.size) as offset:
        (total + offset).store((turn > 0).select(lane.read(total + offset) + lane.read(result + offset), 0))
    return instruction.address


def _multiply_floats(code: Code, product: _Product, lane: Lane) -> None:
    """A strip of the left operand stays in the L1 cache while the right operand streams past it."""
    widths = (4, 2, 1) if code.processor.has("avx512f") else (1,)

    def strip(row: Value, height: int) -> None:
        done = code.constant(0)
        for width in widths:
            columns = (product.columns + (LANES - 1) - done) & -(width * LANES)
            with code.count(columns, width * LANES) as column:
                _register_tile(code, product, lane, row, done + column, height, width)
            done += columns

    with code.count(product.rows, HEIGHT) as row, code.either(product.rows - row > _LAST_HEIGHT) as (is_full, is_last):
        with is_full:
            strip(row, HEIGHT)
        with is_last:
            strip(row, _LAST_HEIGHT)


def _register_tile(
    code: Code, product: _Product, lane: Lane, row: Value, column: Value, height: int, width: int
) -> None:
    """Computes one register tile of the result: `height` rows by `width` vectors."""
    left, right = product.left, product.right
    lines = [left.row((row + i).at_most(product.rows - 1)) for i in range(height)]
    places = [
        product.result.row(row + i) + (column + j * LANES) * lane.size for i in range(height) for j in range(width)
    ]
    sums = [Variable(code.constant(0, F32, LANES)) for _ in places]
    for place in places:
        place.prefetch()

    start = Variable(right.start + column * 4)
    with code.count(product.depth * 4, 4) as offset:
        vectors = [start.get().load(F32, LANES, j * LANES * 4) for j in range(width)]
        start.set(start.get() + right.pitch)
        for i, line in enumerate(lines):
            number = line.load(F32, offset=offset).spread()
            for vector, total in zip(vectors, sums[i * width :], strict=False):
                total.set(number.times_plus(vector, total.get()))

    terms = [total.get() if lane is Lane.REAL else total.get().to(I32).to(I64) for total in sums]
    with code.either(product.adds) as (adds, is_first):
        with adds:
            for place, term in zip(places, terms, strict=True):
                place.store(lane.read(place) + term)
        with is_first:
            for place, term in zip(places, terms, strict=True):
                place.store(term)


def _multiply_integers(code: Code, product: _Product) -> None:
    with code.count(product.rows) as row, code.count(product.columns, LANES) as column:
        place = product.result.row(row) + column * 8
        total = Variable(product.adds.select(place.load(I64, LANES), 0))
        with code.count(product.depth) as k:
            number = product.left.row(row).load(offset=k * 8).spread()
            total.set(total.get() + number * product.right.row(k).load(I64, LANES, column * 8))
        place.store(total.get())


def _zero_row_tails(code: Code, matrix: _Matrix, rows: Value, columns: Value, lane: Lane) -> None:
    """Zeroes the lanes of each row's last vector that lie past the last column."""
    whole = columns & -LANES
    with code.when(whole < columns), code.count(rows) as row:
        place = matrix.row(row) + whole * lane.size
        place.store(code.lanes_below(columns - whole).select(lane.read(place), 0))


def _magnitude_bound(code: Code, matrix: _Matrix, rows: Value, columns: Value) -> Value:
    """An upper bound on the magnitudes in an integer matrix, or `_EXACT + 1` if they are too large for f32."""
    bits = Variable(code.constant(0, I64, LANES))
    with code.count(rows) as row, code.count(columns, LANES) as column:
        bits.set(bits.get() | abs(matrix.row(row).load(I64, LANES, column * 8)))
    bound = code.call(f"llvm.vector.reduce.or.v{LANES}i64", I64, bits.get())
    return ((bound >> 24).equals(0)).select(bound, _EXACT + 1)


def _convert_to_f32(code: Code, matrix: _Matrix, rows: Value, columns: Value) -> None:
    """Converts an s64 matrix to f32 in place. Each row then occupies the first half of its memory."""
    with code.count(rows) as row, code.count(columns, LANES) as column:
        (matrix.row(row) + column * 4).store(matrix.row(row).load(I64, LANES, column * 8).to(I32).to(F32))
