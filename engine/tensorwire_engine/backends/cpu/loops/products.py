"""The GEMM microkernel: multiplies two matrices whose rows are contiguous.

Every sum runs through k in order, whatever its row and column, so results do not depend on the tiling.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ....core.dtypes import DType
from ...numpy.device import CACHE_LINE
from .code import F32, I32, I64, LANES, Code, Scalar, Value, Variable, size_of
from .dots import Dot, dot_for
from .interpreter import Instruction
from .lanes import Lane, element_bits, widened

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

    @classmethod
    def read(cls, instruction: Instruction, spare: int = 0) -> tuple[_Product, list[_Matrix]]:
        """It holds the result, both operands and the `spare` matrices, their pitches, and the axes of m, n and k."""
        starts = [instruction.operand().start for _ in range(3 + spare)]
        result, left, right, *others = (_Matrix(start, instruction.next()) for start in starts)
        rows, columns, depth = (instruction.elements() for _ in range(3))
        return cls(result, left, right, rows, columns, depth, instruction.frame.load() % CHAIN > 0), others


class _Arithmetic(NamedTuple):
    """On operands whose elements are 32-bit words."""

    word: Scalar
    total: Scalar
    result: Scalar
    add: Callable[[Value, Value, Value], Value] = Value.times_plus
    """Of a left word, a right word, and the total."""


def multiply(code: Code, lane: Lane) -> Value:
    """Multiplies two f32 or s64 operands into the result, accumulating after the first step of a chain.

    Rows of the result and of the right operand are padded to whole vectors. Integer operands may be overwritten.
    """
    instruction = Instruction(code)
    product, _ = _Product.read(instruction)
    _, left, right, rows, columns, depth, _ = product
    _zero_row_tails(code, right, depth, columns, lane)
    if lane is Lane.REAL:
        _multiply_words(code, product, _Arithmetic(F32, F32, F32))
        return instruction.address
    _zero_row_tails(code, left, rows, depth, lane)
    largest_sum = _magnitude_bound(code, left, rows, depth) * _magnitude_bound(code, right, depth, columns) * depth
    with code.either(largest_sum <= _EXACT) as (is_exact, is_too_large):
        with is_exact:
            _convert_to_f32(code, left, rows, depth)
            _convert_to_f32(code, right, depth, columns)
            _multiply_words(code, product, _Arithmetic(F32, F32, I64))
        with is_too_large:
            _multiply_integers(code, product)
    return instruction.address


def multiply_narrow(code: Code, left: DType, right: DType) -> Value:
    """As `multiply`, by the processor's dot product. The two spare matrices take the operands, grouped into words."""
    instruction, dot = Instruction(code), dot_for(code.processor, left, right)
    assert dot
    product, (left_words, right_words) = _Product.read(instruction, spare=2)
    _group_along_rows(code, product, left_words, left, dot)
    _group_down_columns(code, product, right_words, right, dot)
    is_swapped = dot.dtypes is not None and dot.dtypes[0] is not left
    add = (lambda a, b, total: dot.add(b, a, total)) if is_swapped else dot.add
    grouped = product._replace(left=left_words, right=right_words, depth=(product.depth + (dot.group - 1)) / dot.group)
    _multiply_words(code, grouped, _Arithmetic(I32, dot.total, dot.total, add))
    return instruction.address


def carry(code: Code, dtype: DType, lane: Lane) -> Value:
    """Before each new chain, adds the last chain's result to a total. The instruction holds both, and their length."""
    instruction = Instruction(code)
    total, result, elements = instruction.operand().start, instruction.operand().start, instruction.next()
    turn = instruction.frame.load()
    with code.when((turn % CHAIN).equals(0)), code.count(elements, LANES) as index:
        place, term = total + index * lane.size, result.load(element_bits(dtype), LANES, index * dtype.itemsize)
        place.store((turn > 0).select(lane.read(place) + widened(term, dtype, lane), 0))
    return instruction.address


def _group_along_rows(code: Code, product: _Product, words: _Matrix, dtype: DType, dot: Dot) -> None:
    with code.count(product.rows) as row, code.count(product.depth, LANES) as k:
        elements = product.left.row(row).load(element_bits(dtype), LANES, k * dtype.itemsize)
        elements = code.lanes_below(product.depth - k).select(elements, 0)
        words.row(row).store(elements.to(dot.element, signed=dtype is DType.S8), k * size_of(dot.element))


def _group_down_columns(code: Code, product: _Product, words: _Matrix, dtype: DType, dot: Dot) -> None:
    with code.count(product.depth, dot.group) as k, code.count(product.columns, LANES) as column:
        word = code.constant(0, I32, LANES)
        for place in range(dot.group):
            line = product.right.row((k + place).at_most(product.depth - 1))
            elements = line.load(element_bits(dtype), LANES, column * dtype.itemsize)
            bits = elements.to(dot.element, signed=dtype is DType.S8).to(I32, signed=False) << 32 // dot.group * place
            word |= (k + place < product.depth).select(bits, 0)
        words.row(k / dot.group).store(word, column * 4)


def _multiply_words(code: Code, product: _Product, arithmetic: _Arithmetic) -> None:
    """A strip of the left operand stays in the L1 cache while the right operand streams past it."""
    widths = (4, 2, 1) if code.processor.has("avx512f") else (1,)

    def strip(row: Value, height: int) -> None:
        done = code.constant(0)
        for width in widths:
            columns = (product.columns + (LANES - 1) - done) & -(width * LANES)
            with code.count(columns, width * LANES) as column:
                _register_tile(code, product, arithmetic, row, done + column, height, width)
            done += columns

    with code.count(product.rows, HEIGHT) as row, code.either(product.rows - row > _LAST_HEIGHT) as (is_full, is_last):
        with is_full:
            strip(row, HEIGHT)
        with is_last:
            strip(row, _LAST_HEIGHT)


def _register_tile(
    code: Code, product: _Product, arithmetic: _Arithmetic, row: Value, column: Value, height: int, width: int
) -> None:
    """Computes one register tile of the result: `height` rows by `width` vectors."""
    left, right, (word, running, result, add) = product.left, product.right, arithmetic
    lines = [left.row((row + i).at_most(product.rows - 1)) for i in range(height)]
    columns = [(column + j * LANES) * size_of(result) for j in range(width)]
    places = [product.result.row(row + i) + offset for i in range(height) for offset in columns]
    sums = [Variable(code.constant(0, running, LANES)) for _ in places]
    for place in places:
        place.prefetch()

    start, row_bytes, strip_bytes = Variable(right.start + column * 4), product.depth * 4, left.pitch * HEIGHT
    with code.count(row_bytes, CACHE_LINE) as done:
        for line in lines:  # the next strip, but not into the L1 cache, where it could evict this one
            line.prefetch(done + strip_bytes, level=2)
        with code.count((done + CACHE_LINE).at_most(row_bytes), 4, start=done) as offset:
            vectors = [start.get().load(word, LANES, j * LANES * 4) for j in range(width)]
            start.set(start.get() + right.pitch)
            for i, line in enumerate(lines):
                number = line.load(word, offset=offset).spread()
                for vector, total in zip(vectors, sums[i * width :], strict=False):
                    total.set(add(number, vector, total.get()))

    terms = [total.get() if result == running else total.get().to(I32).to(result) for total in sums]
    with code.either(product.adds) as (adds, is_first):
        with adds:
            for place, term in zip(places, terms, strict=True):
                place.store(place.load(result, LANES) + term)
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
